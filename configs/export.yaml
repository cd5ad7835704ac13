defaults:
  - export_schema
  - _self_
