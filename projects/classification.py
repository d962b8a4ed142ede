"""python projects/classification.py CONFIG data.root=FOLDER [key=value ...]"""

from ocnn.train import Classification, main

if __name__ == "__main__":
    main(Classification)
