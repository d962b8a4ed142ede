# Airborne LiDAR of the IGN's LiDAR HD programme (France), as LAZ files in train/ and val/.
#   ocnn train projects/configs/ign_lidar_hd.yaml data.root=FOLDER
version: 1
task: segmentation

data:
  fields: [intensity, return_number, number_of_returns]
  # The three classes of vegetation differ only in their height above the ground.
  height_windows: [1, 4, 16]
  classes:
    other: 1
    ground: 2
    low vegetation: 3
    medium vegetation: 4
    high vegetation: 5
    building: 6
  ignore: [64]

octree:
  depth: 9
  voxel_size: 0.2
  features: LF

tiles:
  crop: 24
  size: 80
  margin: 8

augment:
  rotate: [0, 0, 180]
  flip: xy
  scale: 0.2
  shift: 0.05
  drop: 0.4

model:
  name: unet

optimizer:
  lr: 0.002
  weight_decay: 0.05
  warmup: 0.1

train:
  epochs: 8
  samples_per_epoch: 800
  batch_size: 8
  class_balance: 0.5
  label_smoothing: 0.02
  validate_every: 4
  checkpoint_every: 4
