# An autoencoder of ShapeNet models (Chang et al.). See docs/recipes.md.
#   python projects/prepare.py autoencoder ShapeNetV1 FOLDER
#   python projects/autoencoder.py projects/configs/autoencoder.yaml data.root=FOLDER
version: 1
task: autoencoder
data: {val: test}
# The models lie in a cube of side 1. For shapes of any size, set octree.voxel_size=null.
octree: {depth: 6, voxel_size: 0.015625, features: ND, nempty: false}
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01, schedule: poly}
train: {epochs: 300, batch_size: 32, validate_every: 10}
