# The run of `ocnn demo`, sized for two CPU cores.
version: 1
task: segmentation

data:
  height_windows: [4]

octree:
  depth: 7
  voxel_size: 0.5

tiles:
  crop: 18

augment:
  rotate: [0, 0, 180]
  flip: xy
  scale: 0.1
  shift: 0.1

model:
  channels: [16, 24, 32, 48]
  blocks: 1

optimizer:
  lr: 0.01
  warmup: 0.1

train:
  epochs: 2
  samples_per_epoch: 180
  batch_size: 3
  class_balance: 0.3
  workers: 0
