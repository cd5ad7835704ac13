defaults:
  - study_schema
  - preset: laptop
  - sen: semantic
  - study: claim
  - _self_
