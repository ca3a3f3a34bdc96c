"""The settings that every algorithm shares. An algorithm adds its own, and may change the defaults."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from timeloom.pipeline.settings import Fraction, Seed, Settings

Activation = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "linear"]
Widths = Annotated[tuple[Annotated[int, Field(gt=0, le=2**16)], ...], Field(max_length=64)]


class NetworkSettings(Settings):
    hidden: Widths = (64, 64)
    """The width of each hidden layer."""
    activation: Activation = "relu"
    """The activation function after each hidden layer."""
    last_activation: Activation = "linear"
    """The activation function after the last layer."""
    layer_norm: bool = False
    """Apply layer normalisation in each hidden layer."""
    dueling: bool = False
    """Use a dueling head, which splits discrete Q-values into a state value and advantages."""
    deep_heads: bool = True
    """With `dueling`: give the value and the advantages each a hidden layer of half the last width."""
    encoder: Literal["auto", "flat", "conv"] = "auto"
    """Whether the state first goes through convolutions (`conv`) or not (`flat`). `auto` convolves images
    of at least 16 by 16."""
    image_shape: Widths = ()
    """The height, width and channels of a state that is an image, if no environment gives them."""
    channels: Annotated[Widths, Field(min_length=1)] = (16, 32)
    """The number of filters in each convolution. Each convolution halves the height and the width."""
    kernel: PositiveInt = 3
    """The height and width of each filter."""
    module: str | None = None
    """Your own `torch.nn.Module` in place of the hidden layers, named as `package.module:Class`. It is
    built as `Class(inputs, outputs, **arguments)`."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments for `module`."""


class OptimizerSettings(Settings):
    name: str = "Adam"
    """The optimizer: the name of a class in `torch.optim`."""
    learning_rate: PositiveFloat | None = None
    """This optimizer's learning rate. By default, the top-level `learning_rate`."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments for the optimizer."""
    scheduler: str | None = None
    """The learning-rate schedule: the name of a class in `torch.optim.lr_scheduler`. It steps after each
    update."""
    scheduler_arguments: dict[str, JsonValue] = {}
    """Keyword arguments for the scheduler."""


class PolicySettings(Settings):
    kind: Literal["greedy", "softmax"] = "greedy"
    """How the policy chooses: `greedy` takes the best allowed action, and `softmax` draws by the scores."""
    temperature: PositiveFloat = 1.0
    """The softmax temperature, which divides the scores. Q-values are in the reward's own unit."""
    epsilon: Fraction = 0.0
    """The probability of taking a uniformly random allowed action instead."""
    noise: NonNegativeFloat = 0.0
    """For continuous actions: the standard deviation of Gaussian noise, where 1 is half the action's
    range."""


class OnlineSettings(Settings):
    env_args: dict[str, JsonValue] = {}
    """Keyword arguments for the environment."""
    episodes: PositiveInt | None = None
    """Stop after this many episodes, if that comes before `steps`."""
    time_limit: PositiveInt | None = None
    """Cut training episodes at this many steps."""
    prefill: Annotated[int, Field(ge=2)] = 5_000
    """The number of random steps before learning starts. Feature statistics are measured on them."""
    capacity: PositiveInt = 200_000
    """The number of rows that the replay buffer holds."""
    multi_steps: PositiveInt = 1
    """The number of steps in each replayed return (the n of n-step returns)."""
    update_every: PositiveInt = 1
    """The number of environment steps for each update."""
    epsilon: Fraction = 0.1
    """The probability of a random action while a value-based method trains."""
    noise: NonNegativeFloat = 0.2
    """The standard deviation of the exploration noise while a deterministic actor trains."""
    round_episodes: PositiveInt = 4
    """For on-policy methods: the number of episodes to collect before each round of updates."""
    round_steps: PositiveInt | None = None
    """For on-policy methods: if set, a round collects whole episodes until it has this many steps."""
    round_epochs: PositiveInt = 1
    """For on-policy methods: the number of shuffled passes over each round's episodes."""
    batch_episodes: PositiveInt | None = None
    """For on-policy methods: the number of episodes in each batch. By default, the whole round."""


class TrainSettings(Settings):
    algorithm: str
    """The algorithm to train. By default, the best of a few that suit the dataset."""
    steps: PositiveInt = 10_000
    """The total number of gradient updates."""
    batch_size: Annotated[int, Field(gt=0, le=2**22)] = 256
    """The number of rows in a batch. With several processes, each takes this many."""
    accumulate: PositiveInt = 1
    """The number of batches whose gradients are averaged into one update."""
    learning_rate: PositiveFloat = 1e-3
    """The learning rate of every network whose optimizer does not set its own."""
    gradient_clip: PositiveFloat | None = None
    """Clip each network's gradient to this norm."""
    gamma: Fraction = 0.99
    """The discount factor."""
    time_unit: PositiveFloat | None = None
    """If set, discount by the time that passes, as gamma^(time_diff / time_unit), rather than once for
    each decision."""
    use_multi_steps: bool = True
    """If the dataset has multi-step windows, learn from those rather than from single steps."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of the way that target networks move towards the learned ones at each update (Polyak
    averaging; often called tau)."""
    average_steps: PositiveInt = 1
    """Save a moving average of the weights over about this many updates. 1 saves the last weights."""
    reward_scale: PositiveFloat | None = None
    """Rewards are divided by this during training, which gives "scaled rewards". By default, their root
    mean square."""
    reward_boost: dict[str, float] = {}
    """For discrete actions: a constant to add to the reward during training, by the action's name."""
    cpe_heads: bool = False
    """For discrete actions: also train networks for the reward and the policy's value, which `evaluate`
    can use."""
    metrics_to_score: tuple[str, ...] = ()
    """Logged metrics that `cpe_heads`, or the `reward_network` of parametric_dqn, learn beside the reward."""
    network: NetworkSettings = NetworkSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    optimizers: dict[str, OptimizerSettings] = {}
    """Settings that replace `optimizer` for single networks, by name, such as `actor` or `critic`."""
    policy: PolicySettings = PolicySettings()
    online: OnlineSettings = OnlineSettings()
    seed: Seed = 0
    """The random seed for the first weights, the order of the rows and all noise."""
    warm_start: str | None = None
    """An earlier model to start from. Its weights, `network` settings and feature statistics are taken
    over."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Where to train: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    cuda_graphs: bool = True
    """On a GPU, replay each update as one CUDA graph, which is faster. It is not used with a scheduler or
    with `network.module`."""
    bf16: bool = False
    """During training, use bfloat16 for the matrix products between hidden layers of 64 units or more."""
    threads: PositiveInt | None = None
    """The number of CPU threads for torch. By default one for small networks, which gain nothing from
    more."""
    reader_threads: PositiveInt = 2
    """The number of threads that decode Parquet."""
    memory_mb: PositiveInt = 2_048
    """The data loader's memory budget, in MB. A dataset of up to a third of this is kept in memory, and a
    larger one is streamed."""
    log_every: PositiveInt = 100
    """The number of updates between entries in the metrics, checks for divergence and calls of
    `on_metrics`."""
    checkpoint_every: PositiveInt = 1_000
    """The number of updates between checkpoints."""
    cpe: bool = True
    """When training from a dataset, evaluate the model on the select split at intervals, and log the
    scores."""
    cpe_every: PositiveInt | None = None
    """The number of updates between evaluations on the select split. By default one epoch, and at least
    1,000."""
    keep: Literal["last", "best"] = "last"
    """Which weights to save: the `last`, or those that scored `best` on the select split. In `run` the
    default is `best`."""

    @model_validator(mode="before")
    @classmethod
    def _only_trees_keep_constraints(cls, values: dict[str, object]) -> dict[str, object]:
        if "constraints" in values and "constraints" not in cls.model_fields:
            raise ValueError(
                f"{values.get('algorithm')} takes no constraints. Only effect_trees does, which learns "
                "discrete or parametric actions from a dataset. Use that, or check the limits as guardrails."
            )
        return values

    @model_validator(mode="after")
    def _on_policy_batches_fit_a_round(self) -> Self:
        online = self.online
        if online.round_steps is None and (online.batch_episodes or 0) > online.round_episodes:
            raise ValueError("online.batch_episodes is larger than online.round_episodes")
        return self


RESUMABLE = frozenset(
    {
        "steps",
        "device",
        "cuda_graphs",
        "bf16",
        "threads",
        "reader_threads",
        "log_every",
        "checkpoint_every",
        "cpe",
        "cpe_every",
        "warm_start",
        "policy",
    }
)
"""The settings that may change when training is resumed."""


class CriticSettings(TrainSettings):
    twin_critics: bool = True
    """Train two critics and bootstrap from the lower value, which counters overestimation."""


class PolicyGradientSettings(TrainSettings):
    reward_clip: float | None = None
    """Cap each reward at this value when computing returns."""
    normalize: bool = False
    """Divide returns by their standard deviation within the episode."""
    subtract_mean: bool = True
    """With `normalize`: also subtract the episode's mean return."""
    floor_at_zero: bool = False
    """Replace negative returns by 0."""
    value_network: bool = True
    """Subtract a learned state value from the returns, as a baseline. On by default unless `normalize` is
    set."""
    td_advantage: bool = False
    """Estimate the advantage as r + discount * V(s') - V(s), rather than as the return less V(s)."""
    entropy_weight: NonNegativeFloat = 0.0
    """Weight of a bonus for the policy's entropy."""

    @model_validator(mode="before")
    @classmethod
    def _normalising_drops_the_baseline(cls, values: dict[str, object]) -> dict[str, object]:
        try:  # It may still be text, such as "no".
            normalize = TypeAdapter(bool).validate_python(values.get("normalize", False))
        except ValidationError:
            return values
        return {"value_network": not normalize} | values

    @model_validator(mode="after")
    def _baseline_fits(self) -> Self:
        if self.normalize and self.value_network:
            raise ValueError("a value_network cannot learn normalized returns: choose one of the two")
        if self.td_advantage and not self.value_network:
            raise ValueError("td_advantage needs the value_network")
        return self
