"""The AutoTTS recordings (github.com/zhengkid/AutoTTS; Zheng et al. 2026): 128 Qwen3 samples per problem."""

from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from tot_bench.core import UserError

from ..common.paper import RemoteRepository
from .task import QA

COMMIT = "3cd98d12c7cb999afc5c21381f22ea5811ac6c05"
DATA_DIRECTORY = "efficient_reasoning_controller/test_environment"
REPOSITORY = RemoteRepository(
    name="autotts",
    commit=COMMIT,
    base_url=f"https://raw.githubusercontent.com/zhengkid/AutoTTS/{COMMIT}/{DATA_DIRECTORY}/",
    checksums=Path(__file__).with_name("autotts_checksums.txt"),
    setting="pool_dir",
)

ModelSize = Literal["0.6B", "1.7B", "4B", "8B"]


class AutoTTS(QA):
    benchmark: Literal["aime24", "aime25", "hmmt25"] = "aime25"
    model_size: ModelSize = "4B"  # of Qwen3
    pool_dir: str | None = None
    cache_dir: str | None = None

    @cached_property
    def data_source(self) -> str:
        path = f"Qwen3-{self.model_size}/{self.benchmark}.json"
        return str(REPOSITORY.fetch(path, self._local_directory, self.cache_dir))

    def select_recorded_model(self, name: str | None) -> "AutoTTS":
        """Return this task with the samples of the model `name`, which defaults to that of `model_size`."""
        sizes = {f"Qwen3-{size}": size for size in get_args(ModelSize)}
        if name is not None and name not in sizes:
            raise UserError(f"The name of a model in the AutoTTS recordings is one of {', '.join(sizes)}, got {name}.")
        if name is None or sizes[name] == self.model_size:
            return self
        settings = {field: getattr(self, field) for field in self.model_fields_set}
        return type(self)(**settings | {"model_size": sizes[name]})

    @property
    def _local_directory(self) -> Path | None:
        """The parent of the per-model directories. The setting may name it, its parent or a checkout."""
        if not (setting := self.data or self.pool_dir):
            return None
        root = Path(setting).expanduser()
        return next(filter(Path.is_dir, (root / DATA_DIRECTORY, root / REPOSITORY.name)), root)
