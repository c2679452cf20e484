#!/usr/bin/env bash
# Everything that needs a GPU: its tests, the ladder, the search and fine-tuning. One failure does not hide the rest.
cd "$(dirname "$0")/.." || exit
python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: PyTorch finds no GPU")' || exit
status=0
python -m pytest -q -m gpu || status=1
python -m pytest -q tests/test_search.py tests/test_gumbel.py -k "cases and triton" || status=1
python benchmarks/bench.py || status=1
python benchmarks/bench_search.py || status=1
python benchmarks/bench_xtra.py --only cost || status=1
exit $status
