model:
  _target_: shapes.Regressor
  net:
    _target_: torch.nn.Linear
    in_features: 3
    out_features: 1
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.01
data:
  _target_: shapes.Points
  shuffle: true
trainer:
  _target_: lightning.Trainer
  max_epochs: 3
  default_root_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      monitor: score
    - _target_: lightning.pytorch.callbacks.TQDMProgressBar
