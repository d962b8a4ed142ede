# Airborne LiDAR of the IGN's LiDAR HD programme (France), as LAZ files in train/ and val/.
#   ocnn train projects/configs/ign_lidar_hd.yaml data.root=FOLDER
version: 1
task: segmentation

data:
  fields: [intensity, return_number, number_of_returns]
  # The three classes of vegetation differ only in their height above the ground.
  height_windows: [0.6, 1.2, 2.5, 5, 16]
  classes:
    other: 1
    ground: 2
    low vegetation: 3
    medium vegetation: 4
    high vegetation: 5
    building: 6
  ignore: [64]

octree:
  depth: 10
  voxel_size: 0.1
  features: LF

tiles:
  crop: 20
  size: 80
  margin: 8

augment:
  rotate: [4, 4, 180]
  flip: xy
  scale: 0.35
  uniform_scale: false
  shift: 0.05
  drop: 0.75

model:
  name: unet
  # Four tiles are soon learnt by heart, so the network is small and strongly regularised.
  channels: [32, 32, 32, 64, 128, 256]
  blocks: 1

optimizer:
  lr: 0.006
  weight_decay: 0.2
  warmup: 0.1

train:
  epochs: 20
  samples_per_epoch: 800
  batch_size: 8
  class_balance: 0.5
  label_smoothing: 0.02
  lovasz_weight: 1
  ema_decay: 0.995
  validate_every: 10
  checkpoint_every: 10
