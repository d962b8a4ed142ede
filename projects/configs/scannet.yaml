# ScanNet v2 (Dai et al.), 20 classes. See docs/recipes.md.
#   python projects/prepare.py scannet RAW FOLDER
#   torchrun --nproc-per-node 4 projects/segmentation.py projects/configs/scannet.yaml data.root=FOLDER
version: 1
task: segmentation

data:
  fields: [red, green, blue]
  classes:
    wall: 1
    floor: 2
    cabinet: 3
    bed: 4
    chair: 5
    sofa: 6
    table: 7
    door: 8
    window: 9
    bookshelf: 10
    picture: 11
    counter: 12
    desk: 14
    curtain: 16
    refrigerator: 24
    shower curtain: 28
    toilet: 33
    sink: 34
    bathtub: 36
    other furniture: 39
  ignore_unlisted: true

octree: {depth: 10, voxel_size: 0.02, features: NDF}
tiles: {margin: 1, draw: files}

augment:
  rotate: [0, 0, 180]
  scale: 0.2
  shift: 0.1
  elastic: [[0.1, 0.2], [0.4, 0.8]]
  color_contrast: true
  color_shift: 0.1
  color_noise: 0.05

model: {name: unet}
# Totals for four GPUs, each with 4 scenes and a rate of 0.05.
optimizer: {name: sgd, lr: 0.2, weight_decay: 0.0001, schedule: poly}
train: {epochs: 600, batch_size: 16, validate_every: 10}
