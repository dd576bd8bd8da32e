import sys

from cm6.slurm.supervisor import main

if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
