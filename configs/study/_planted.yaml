# @package _global_
# What the planted studies share: a small fixed model, and no augmentation, since single pixels matter.
augment: {rotation: 0, zoom: 0, shift: 0, intensity: 0}
model: {stem_width: 4, token_width: 16, depth: 1}
sen: {rule: none, k_start: 1, k_max: 2, validations: 10, kinds: [tokenizer, projection, head], k_max_by_kind: {gmlp: 0, attention: 0}}
train: {steps: 150, batch_size: 32, optimizer: adamw, learning_rate: 0.02, log_every: 50}
