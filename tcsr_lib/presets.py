"""The presets. Each lists its differences from config.py's defaults: the TCSR paper's Table 2."""

from typing import Any

EFFICIENTZERO = dict(  # the released program
    gradient_scale=0.5,
    projector_width=1024,
    predictor_width=512,
)

LARGE = dict(  # XTRA's Table 4: the released program with a deeper encoder
    gradient_scale=0.5,
    projector_width=1024,
    predictor_width=512,
    blocks=4,
    envs=8,
    max_frames=108_000,
    reanalysed_share=1.0,
)

# What all the presets for a CPU share.
CPU = dict(
    encoder="strided",  # a small part of the paper's arithmetic, and it is shown what moved
    one_hot_actions=True,  # a small network tells separate planes apart more easily than levels
    batch_norm="pooled",  # one BN call in place of one for each step
    optimiser="adamw",  # it needs far fewer updates than SGD
    weight_decay=0.01,  # AdamW's usual
    grey=True,  # a third of the pixels
    discount=0.97,  # a value travels back one return a target refresh, and refreshes are few
    shift=2,  # without any, an agent learned its training games by heart
    decoder_batch=16,  # the decoder costs more than the agent
)

SMALL = CPU | dict(  # an hour of a CPU
    updates=21_000,  # what that time allows
    batch_size=64,
    learning_rate=0.002,
    envs=16,  # an acting step is mostly overhead, whatever its batch
    frame_size=64,  # at 48, Breakout levelled off at half the score
    planes=32,  # narrower networks and a shorter unroll make an update cheap
    lstm_size=64,
    projector_width=128,
    unroll=3,
    horizon=3,
    support=30,  # values are mostly below 1, so the bins are few and fine
    resolution=10,
    value_weight=2.0,  # and their loss counts for more
    simulations=16,  # even so, searching takes half of the time
    acting_every=50,
    target_every=700,  # each refresh costs a sweep of the whole replay
    target_lag=False,  # with so few refreshes, older weights would be too old
    checkpoint_every=1000,
    dataset_steps=96_000,  # XTRA's datasets are about as long as a run
    dataset_games=16,
    imitation=0.9,  # without it, a teacher can end below random play
)

QUICK = CPU | dict(  # 20 minutes of one core
    updates=17_500,  # what that time allows
    batch_size=64,
    learning_rate=0.003,  # large steps early
    anneal=True,  # and weights that settle while steps are still being collected
    weight_decay=0.1,
    collect_share=0.92,  # the last updates have almost no learning rate, so few are set aside
    envs=20,  # an acting step is mostly overhead, whatever its batch
    frame_size=64,  # at 48, Breakout levelled off at half the score
    encoder="pooled",  # it learns what earns a reward in fewer updates
    head_max=True,  # and so do heads that see a thing wherever it is
    head_width=64,
    planes=32,  # narrow networks and a short unroll make searches and updates cheap
    stack=3,  # two changes show how things move
    light_dynamics=True,
    head_block=False,
    projector_width=64,
    predictor_width=32,
    unroll=3,
    lstm_size=0,  # one step of lookahead has no use for a value prefix
    reward_weight=4.0,  # rewards are rare, so their loss is small
    support=68,  # room for a reward on every step, which is worth 200
    resolution=5,  # most values are small, so the bins are fine
    value_weight=2.0,  # and their loss counts for more
    gumbel=True,  # its first step of lookahead is one call of the model
    simulations=8,
    considered=8,
    gumbel_floor=0.001,  # where rewards are rare, actions differ by about 0.005
    prior_weight=0.9,  # the logits stay bounded
    uniform_share=0.03,  # and an action that was written off can come back
    value_visits=0.0,  # the value's error can be larger than the differences between actions
    value_target="improved",  # the network's value is that of all the replay's past play
    first_discount=0.97,
    discount=0.995,  # staying alive is worth much
    first_td_steps=10,
    td_steps=3,
    first_temperature=0.25,  # play well from the start
    detours=0.02,  # and explore by holding actions
    absorbing=True,  # a search that looks past a lost life imagines no rewards there
    stored_latents=True,  # an update then encodes a fifth as many observations
    replacement=True,
    priority_correction=0.5,  # so that rare rewards count for more
    reanalysed_share=1.0,
    acting_every=50,
    first_target_every=100,  # sweeps are frequent while they are cheap
    target_every=1170,
    target_lag=False,  # with so few refreshes, older weights would be too old
    checkpoint_every=1000,
    dataset_steps=96_000,  # XTRA's datasets are about as long as a run
    dataset_games=4,  # in shorter shards, few games end
    window_steps=96_000,  # a teacher that holds all its data scores more
    imitation=0.9,  # without it, a teacher can end below random play
    whole_batches=True,  # the student then keeps more of its teachers' skill
    warm_start=True,  # a student has already learned to look far ahead
    mix_sources=False,  # batches this small give the sources weights near 0, for twice the work
)

GYM = CPU | dict(  # a small Gymnasium task, in five minutes of one core
    steps=32_000,  # what that time allows
    updates=5000,
    batch_size=128,
    learning_rate=0.002,
    anneal=True,  # the differences between actions are small, so the weights must settle
    collect_share=0.95,
    envs=8,
    stack=1,
    shift=0,  # a shift can push a whole cell out of a small picture
    frame_size=32,  # small networks are enough
    planes=16,
    head_block=False,
    head_width=64,
    lstm_size=0,
    projector_width=64,
    predictor_width=32,
    unroll=2,
    support=46,  # room for the largest reward on every step, which is worth 100
    resolution=5,
    value_weight=2.0,
    gumbel=True,  # one step of lookahead. `quick` gives the reasons for what follows
    simulations=0,
    considered=8,
    gumbel_floor=0.001,
    prior_weight=0.9,
    uniform_share=0.03,
    value_visits=0.0,
    value_target="improved",
    first_temperature=0.25,
    detours=0.1,
    stored_latents=True,
    replacement=True,
    reanalysed_share=1.0,
    discount=0.99,  # a cart drifts off its track over hundreds of steps
    first_td_steps=10,
    on_policy=True,  # without it, a stochastic task's rarer actions look too poor to try
    acting_every=20,
    first_target_every=25,
    target_every=80,  # and values must travel back that far
    target_lag=False,
    random_share=0.1,  # learning starts at the first success
    batch_norm_share=0.2,  # one push changes a value by less than a batch's statistics do
    checkpoint_every=1000,
)

SMOKE = CPU | dict(  # every stage of a run in seconds, for tests: it learns nothing
    steps=200,
    updates=40,
    batch_size=16,
    learning_rate=0.001,
    value_weight=1.0,
    envs=4,
    max_frames=240,
    frame_size=32,
    planes=8,
    lstm_size=16,
    support=10,
    projector_width=32,
    predictor_width=16,
    simulations=4,
    acting_every=5,
    target_every=10,
    eval_episodes=2,
    eval_max_frames=400,
    log_every=5,
    checkpoint_every=10,
    snapshots=2,
    dataset_steps=240,
    dataset_games=3,
    window_steps=120,
)

PRESETS: dict[str, dict[str, Any]] = dict(
    paper={},
    efficientzero=EFFICIENTZERO,
    large=LARGE,
    small=SMALL,
    smoke=SMOKE,
    gym=GYM,
    quick=QUICK,
)


# With --env, every preset has these.
ANY_ENV = dict(
    max_frames=0,  # the environment's own limit
    eval_max_frames=0,
    grey=False,  # two colours can have the same grey
    keep_final=True,
    scale_rewards=True,
    absorbing=True,
)


def preset_settings(name: str, env: str) -> dict[str, Any]:
    return PRESETS.get(name, {}) | (ANY_ENV if env else {})
