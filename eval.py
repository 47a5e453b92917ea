"""Test a saved model: python eval.py model=RUN/split_1/model.safetensors dataset=dtd"""

from subcat_torch.cli.hydra_main import evaluate

if __name__ == "__main__":
    evaluate()
