"""A sign is a message that a driver, a loader or an engine prints, and what it means by itself."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from doctor.evidence.source import Source
from feed.base.findings import FindingId

Confidence = Literal["certain", "likely", "possible"]
Blame = Literal["machine", "package", "model", "engine", "settings", "unknown"]
Task = Literal["compiling", "conversion"]
Product = Literal["ollama", "koboldcpp", "lm-studio", "vllm", "localai", "gpt4all", "llamafile"]
Search = Literal["rocm", "ollama-for-nvidia"]
Spoiler = Literal["template", "context", "rope"]
Progress = Literal["serves-soon", "runs", "runs-its-only-model", "runs-by-itself"]


class Depth(IntEnum):
    """How near something comes to the root. What is deeper explains what is shallower, which is then not reported."""

    CAUSE = 0
    """It says what is wrong."""
    ERROR = 1
    """A call failed, in a way that has few causes."""
    SYMPTOM = 2
    """No GPU was found, or the program gave up."""
    CRASH = 3
    FAILURE = 4
    """It says only that the run is over."""
    SLOW = 5
    """The run goes on, wholly or partly without the GPU."""
    NOISE = 6
    """It says only that something went wrong."""


class Message(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One wording of a sign."""

    pattern: str
    example: str
    source: str
    """Where the example stands: a project, its version and a file, or a public report."""


class Case(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A narrower reading of a sign. The fields that it sets take the place of the sign's."""

    line: str = ""
    """A pattern for the line that shows the sign."""
    value: str = ""
    """A pattern for what the sign's own pattern captured."""
    id: FindingId | None = None
    confidence: Confidence | None = None
    summary: str | None = None
    rivals: tuple[FindingId, ...] | None = None
    advice: str | None = None
    blame: Blame | None = None
    search: Search | None = None
    past_once: Progress | None = None
    topic: str | None = None
    """Only for weighing: the facts of a run go by the sign's own."""

    def narrow(self, sign: "Sign") -> "Sign":
        fields = {name: each for name, each in asdict(self).items() if name not in ("line", "value")}
        return replace(sign, **{name: each for name, each in fields.items() if each is not None})


class Sign(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: FindingId
    depth: Literal["cause", "error", "symptom", "crash", "failure", "slow", "noise"]
    confidence: Confidence
    """`certain` only if its words state the finding, whatever else the log holds."""
    summary: str
    """`{}` stands for what the pattern captured."""
    messages: tuple[Message, ...] = ()
    cuda: int | None = None
    nvml: int | None = None
    """The return code that it stands for. Programs also print it by number."""
    unless: str = ""
    """A line that also matches this does not count."""
    optional: bool = False
    """A program may only warn of it, and do without."""
    vague: bool = False
    """It says that something failed, and hardly what. A wording or a stage then gives a better guess."""
    votes: bool = True
    """An unknown error that reads like its examples may have its cause. Not so if they are no fault by themselves."""
    mid_answer: bool = False
    """It broke off a request. However vague, that is a new failure, and not an earlier one told again."""
    latest: bool = False
    """Its last lines count, and not its first: a run may slow down as it goes."""
    task: Task | None = None
    """Only that task prints it."""
    app: Product | None = None
    """Its summary speaks of that app's parts, so it is no guess for another's log."""
    search: Search | None = None
    """Whose search for a GPU found none, where that is not a CUDA program's or nvidia-smi's."""
    past_once: Progress | None = None
    """What shows that the program got over it, so that it is only a warning."""
    spoils: Spoiler | None = None
    """What it shows to be amiss in the model's input, so that garbage is no fault of the engine."""
    topic: str | None = None
    """Names the rule that weighs it against the other facts."""
    rivals: tuple[FindingId, ...] = ()
    advice: str | None = None
    """Its entry in the table of advice, where that of its id is not the best."""
    blame: Blame | None = None
    cases: tuple[Case, ...] = ()
    """The first that fits counts."""


class Sighting(Struct, frozen=True):
    sign: Sign
    sources: tuple[Source, ...]
    value: str = ""
    """What the pattern captured."""
    voice: Literal["printed", "retold", "guessed"] = "printed"
    only_warned: bool = False
    went_on: bool = False
    """The program served soon after."""
    outlived: bool = False
    """The program started or answered at some time after the last of these lines."""
    near_end: bool = False
    """Few lines follow the last of these."""
    raised: bool = False
    """It is the text of an exception."""
    case: Case | None = None

    @property
    def narrowed(self) -> Sign:
        """The sign, as the case that fits reads it."""
        return self.case.narrow(self.sign) if self.case else self.sign


class Suspect(Struct, frozen=True):
    """A line that may tell of trouble, in words that no sign knows."""

    source: Source
    line: str
    """Whole, if it was wrapped."""
    reason: str
    """Without the words that stand before any reason."""
    only_warned: bool
    at_end: bool
    """The log stops there."""
    failed: bool
    """The log reports a failure."""
    tasks: frozenset[Task]
    """Those that the log shows."""


class Likeness(Struct, frozen=True):
    """A known message that a suspect reads like."""

    suspect: Suspect
    sign: Sign
    example: str
    score: float
    """From 0 to 1, for the same words."""
