#!/usr/bin/env bash
# Everything that needs a GPU, in stages that are each stopped within ten minutes.
#
#     benchmarks/gpu.sh            # all the stages, the most telling first
#     benchmarks/gpu.sh pace       # only those named
#
# All that they print is added to gpu-report.txt. Please send us that file.
# Compiled code is kept, so a stage that ran out of time gets further when it is run again.
set -o pipefail
cd "$(dirname "$0")/.." || exit

declare -A commands=(
  [correct]='python -m pytest -q -m "gpu and not compiles"'
  [cases]='python -m pytest -q tests/test_search.py tests/test_gumbel.py -k "cases and triton"'
  [pace]='python benchmarks/bench_run.py'
  [compiled]='python -m pytest -q -m "gpu and compiles"'
  [ladder]='python benchmarks/bench.py'
  [search]='python benchmarks/bench_search.py'
  [xtra]='python benchmarks/bench_xtra.py'
)
all=(correct cases pace compiled ladder search xtra)
(($#)) || set -- "${all[@]}"
for stage; do
  [[ $stage && ${commands[$stage]} ]] || { echo "error: the stages are ${all[*]}, not '$stage'" >&2; exit 2; }
done

card=$(python -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("error: PyTorch finds no GPU")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)') || exit

status=0
for stage; do  # one failure does not hide the rest
  {
    echo "== $stage on $card, at commit $(git rev-parse --short HEAD 2>/dev/null)"
    SECONDS=0
    PYTHONUNBUFFERED=1 timeout --foreground --kill-after 10 570 bash -c "${commands[$stage]}"
    code=$?
    ((code == 124)) && echo "It ran out of time."
    echo "== $stage ended with status $code after $SECONDS s"
    ((code == 0))
  } 2>&1 | tee -a gpu-report.txt || status=1
done
exit $status
