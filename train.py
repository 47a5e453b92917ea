"""Fit and test the method on each split of a dataset: python train.py dataset=dtd"""

from subcat_torch.cli.hydra_main import train

if __name__ == "__main__":
    train()
