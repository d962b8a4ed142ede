# ModelNet40 (Wu et al.) with HRNet. See docs/recipes.md.
#   python projects/prepare.py modelnet40 ModelNet40 FOLDER
#   ocnn train projects/configs/modelnet40_hrnet.yaml data.root=FOLDER
version: 1
task: classification
data: {val: test}
octree: {depth: 6, fill: 1, features: ND, orient_normals: xyz, nempty: false}
augment: {rotate: [0, 0, 5], scale: 0.25, uniform_scale: true, shift: 0.125}
model: {name: hrnet, stages: 3}
optimizer: {name: sgd, lr: 0.1, weight_decay: 0.0005, schedule: step, milestones: [120, 180, 240]}
train: {epochs: 280, batch_size: 32, validate_every: 5}
