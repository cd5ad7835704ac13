defaults:
  - train_schema
  - preset: laptop
  - sen: semantic
  - _self_
