# No teacher: views agree, and cases spread as a standard normal does.
kind: sigreg
repulsion: 0.05
