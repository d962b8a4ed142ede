# Dense surfaces from sparse, noisy points on ShapeNet models (Chang et al.). See docs/recipes.md.
#   python projects/prepare.py completion RAW FOLDER
#   python projects/completion.py projects/configs/completion.yaml data.root=FOLDER
version: 1
task: completion
data: {val: test}
octree: {depth: 6, fill: 0.95, features: L, nempty: false}
scan: {points: 3000, noise: 0.0095}
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01, schedule: poly}
train: {epochs: 300, batch_size: 32, validate_every: 10}
