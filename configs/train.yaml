defaults:
  - train_schema
  - sen: semantic
  - _self_
