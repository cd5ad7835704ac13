"""The training loop, snapshots and ZeRO. Needs only an initialised `torch.distributed`."""
