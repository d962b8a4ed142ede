# ShapeNetPart (Yi et al.) with SegNet; add model.name=unet for UNet. See docs/recipes.md.
#   python projects/prepare.py shapenet_part RAW FOLDER
#   python projects/part_segmentation.py projects/configs/shapenet_part.yaml data.root=FOLDER
# That script sets each category's classes, epochs and schedule.
version: 1
task: segmentation
data: {val: test}
octree: {depth: 5, fill: 0.8, features: ND, orient_normals: xyz, nempty: false}
augment: {rotate: [0, 5, 0], scale: 0.25, shift: 0.25}
model: {name: segnet, stages: 3, interp: linear}
optimizer: {name: sgd, lr: 0.1, weight_decay: 0.0005}
train: {batch_size: 32, validate_every: 50, checkpoint_every: 10}
