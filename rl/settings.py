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
    """After each hidden layer."""
    last_activation: Activation = "linear"
    """After the last layer."""
    layer_norm: bool = False
    """Normalise each hidden layer."""
    dueling: bool = False
    """Split discrete Q-values into a state value and advantages."""
    deep_heads: bool = True
    """Give each of those two heads a hidden layer of half the width."""
    encoder: Literal["auto", "flat", "conv"] = "auto"
    """`auto` convolves observations that are images of at least 16 by 16."""
    image_shape: Widths = ()
    """Height, width and channels of the state, where no environment says so."""
    channels: Annotated[Widths, Field(min_length=1)] = (16, 32)
    """Filters of each convolution. Each halves the height and the width."""
    kernel: PositiveInt = 3
    """The side of each filter."""
    module: str | None = None
    """`package.module:Class`, your own `torch.nn.Module`, built as `Class(inputs, outputs, **arguments)`."""
    arguments: dict[str, JsonValue] = {}
    """For `module`."""


class OptimizerSettings(Settings):
    name: str = "Adam"
    """A class of `torch.optim`."""
    learning_rate: PositiveFloat | None = None
    """Takes the place of the top-level `learning_rate`."""
    arguments: dict[str, JsonValue] = {}
    """For the optimizer."""
    scheduler: str | None = None
    """A class of `torch.optim.lr_scheduler`, stepped after each update."""
    scheduler_arguments: dict[str, JsonValue] = {}
    """For the scheduler."""


class PolicySettings(Settings):
    kind: Literal["greedy", "softmax"] = "greedy"
    """Take the best allowed action, or draw from the softmax of the scores."""
    temperature: PositiveFloat = 1.0
    """Divides the scores before the softmax. Q-values are in the reward's own unit."""
    epsilon: Fraction = 0.0
    """The chance of a uniformly random allowed action."""
    noise: NonNegativeFloat = 0.0
    """Continuous actions: the standard deviation of Gaussian noise, in halves of the action's range."""


class OnlineSettings(Settings):
    env_args: dict[str, JsonValue] = {}
    """Arguments for the environment."""
    episodes: PositiveInt | None = None
    """Stop after this many episodes, if that comes before `steps`."""
    time_limit: PositiveInt | None = None
    """Cut training episodes at this many steps."""
    prefill: Annotated[int, Field(ge=2)] = 5_000
    """Random steps before learning starts. Feature statistics come from them."""
    capacity: PositiveInt = 200_000
    """Rows in the replay buffer."""
    multi_steps: PositiveInt = 1
    """Steps in each replayed return."""
    update_every: PositiveInt = 1
    """Environment steps for each update."""
    epsilon: Fraction = 0.1
    """Exploration of the value methods."""
    noise: NonNegativeFloat = 0.2
    """Exploration of the deterministic actors."""
    round_episodes: PositiveInt = 4
    """On-policy methods: episodes to collect before each round of updates."""
    round_steps: PositiveInt | None = None
    """Or collect whole episodes until they have this many steps."""
    round_epochs: PositiveInt = 1
    """Shuffled passes over each round."""
    batch_episodes: PositiveInt | None = None
    """Episodes in each on-policy batch. By default, the whole round."""


class TrainSettings(Settings):
    algorithm: str
    """By default, the offline default for the dataset's kind of action."""
    steps: PositiveInt = 10_000
    """Updates in all."""
    batch_size: Annotated[int, Field(gt=0, le=2**22)] = 256
    """Rows in each batch, of each process."""
    accumulate: PositiveInt = 1
    """Batches whose gradients are averaged into one update."""
    learning_rate: PositiveFloat = 1e-3
    """Of every network."""
    gradient_clip: PositiveFloat | None = None
    """The largest norm of each network's gradient."""
    gamma: Fraction = 0.99
    """The discount."""
    time_unit: PositiveFloat | None = None
    """Discount by gamma^(time_diff / time_unit), not once for each decision."""
    use_multi_steps: bool = True
    """Learn from a multi-step dataset's windows, not from its single steps."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    """How far the target networks move toward the learned ones at each update."""
    average_steps: PositiveInt = 1
    """The saved weights are a moving average over about this many updates."""
    reward_scale: PositiveFloat | None = None
    """Rewards are divided by this inside the trainer. By default, their root mean square."""
    reward_boost: dict[str, float] = {}
    """Discrete actions: a constant to add to the reward, by action."""
    cpe_heads: bool = False
    """Discrete actions: also learn the reward and the policy's value, for `evaluate`."""
    metrics_to_score: tuple[str, ...] = ()
    """Metrics that the CPE heads, or the parametric reward network, learn beside the reward."""
    network: NetworkSettings = NetworkSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    optimizers: dict[str, OptimizerSettings] = {}
    """Takes the place of `optimizer` for one network, such as `actor` or `critic`."""
    policy: PolicySettings = PolicySettings()
    online: OnlineSettings = OnlineSettings()
    seed: Seed = 0
    """Of the weights, the order of the rows and all noise."""
    warm_start: str | None = None
    """A model whose weights, `network` and feature statistics training starts from."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    cuda_graphs: bool = True
    """On a GPU, replay each update as one CUDA graph. Not with a scheduler or your own module."""
    bf16: bool = False
    """While training, multiply in bfloat16 between hidden layers of 64 units or more."""
    threads: PositiveInt | None = None
    """CPU threads. By default one for small networks, where more only wait on each other."""
    reader_threads: PositiveInt = 2
    """Threads that decode Parquet."""
    memory_mb: PositiveInt = 2_048
    """What the loader may hold. A dataset of up to a third of this stays resident; a larger one streams."""
    log_every: PositiveInt = 100
    """Updates between entries in the metrics, checks for divergence and calls of `on_metrics`."""
    checkpoint_every: PositiveInt = 1_000
    """Updates between checkpoints."""
    cpe: bool = True
    """From a dataset: evaluate the model on the select split as it trains, into the metrics."""
    cpe_every: PositiveInt | None = None
    """Updates between those evaluations. By default an epoch, and at least 1,000."""
    keep: Literal["last", "best"] = "last"
    """The weights to save: the last, or those that scored best on the select split. In `run`, `best`."""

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
    """Learn two critics, and bootstrap from the lower."""


class PolicyGradientSettings(TrainSettings):
    reward_clip: float | None = None
    """Rewards above this count as this in returns."""
    normalize: bool = False
    """Divide returns by their standard deviation within the episode."""
    subtract_mean: bool = True
    """When normalising, also subtract their mean."""
    floor_at_zero: bool = False
    """Negative returns count as 0."""
    value_network: bool = True
    """Subtract a learned baseline. By default there is one unless `normalize` is set."""
    td_advantage: bool = False
    """Use r + discount * V(s') - V(s) in place of the return less V(s)."""
    entropy_weight: NonNegativeFloat = 0.0
    """Of a bonus for the policy's entropy."""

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
