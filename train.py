"""torchrun --nproc_per_node=2 train.py --config configs/cpu.yaml --data DIR --run-dir RUN"""

from cm6.train import main

if __name__ == "__main__":
    raise SystemExit(main())
