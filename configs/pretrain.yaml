defaults:
  - pretrain_schema
  - preset: laptop
  - sen: gradient
  - ssl: sigreg
  - _self_
