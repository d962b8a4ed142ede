"""python projects/segmentation.py CONFIG data.root=FOLDER [key=value ...]"""

from ocnn.train import Segmentation, main

if __name__ == "__main__":
    main(Segmentation)
