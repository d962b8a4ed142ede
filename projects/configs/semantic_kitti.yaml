# SemanticKITTI (Behley et al.; scans by Geiger et al.), read as it is downloaded. See docs/recipes.md.
#   torchrun --nproc-per-node 4 projects/segmentation.py projects/configs/semantic_kitti.yaml \
#       data.root=dataset/sequences
version: 1
task: segmentation

data:
  train: [00/velodyne, 01/velodyne, 02/velodyne, 03/velodyne, 04/velodyne,
          05/velodyne, 06/velodyne, 07/velodyne, 09/velodyne, 10/velodyne]
  val: 08/velodyne
  fields: [intensity]
  # Ids from 252 are the moving objects of a class.
  classes:
    road: 40
    sidewalk: 48
    parking: 44
    other-ground: 49
    building: 50
    car: [10, 252]
    truck: [18, 258]
    bicycle: 11
    motorcycle: 15
    other-vehicle: [20, 259]
    vegetation: 70
    trunk: 71
    terrain: 72
    person: [30, 254]
    bicyclist: [31, 253]
    motorcyclist: [32, 255]
    fence: 51
    pole: 80
    traffic-sign: 81
  ignore_unlisted: true

# A cube of 200 m.
octree: {depth: 12, voxel_size: 0.048828125, features: PF}
tiles: {margin: 5, draw: files}
augment: {rotate: [0, 0, 180], scale: 0.05}
model: {name: unet}
# Totals for four GPUs, each with 2 sweeps and a rate of 0.06.
optimizer: {name: sgd, lr: 0.24, weight_decay: 0.0001, schedule: poly}
train: {epochs: 20, batch_size: 8}
