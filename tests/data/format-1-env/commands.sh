# How these folders were made, from this one. They are never made again.
tiny="--preset smoke --precision fp32 --frame-size 16 --planes 4 --lstm-size 4 --projector-width 4 --predictor-width 4"
python ../../../train.py --env CartPole-v1 $tiny --out unfinished --log-every 1 --time-limit 0.8
python ../../../eval.py unfinished --export agent
