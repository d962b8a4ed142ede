# Urban objects of the course GEO5017 (TU Delft), in <class>/train/ and <class>/test/.
#   ocnn train projects/configs/geo5017_urban_objects.yaml data.root=FOLDER
version: 1
task: classification

data:
  val: test
  # Each object is scaled to fill the octree; its height in metres tells the network its size.
  height_windows: [2, 50]

octree:
  depth: 5
  features: LPF

augment:
  rotate: [0, 0, 180]
  flip: xy
  scale: 0.2
  uniform_scale: false
  shift: 0.1
  drop: 0.5

model:
  name: resnet
  stages: 3
  blocks: 2
  dropout: 0.3

optimizer:
  lr: 0.002
  weight_decay: 0.05
  warmup: 0.1

train:
  epochs: 6
  samples_per_epoch: 1600
  batch_size: 32
  label_smoothing: 0.1
  validate_every: 3
  checkpoint_every: 3
