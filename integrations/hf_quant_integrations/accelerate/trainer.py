"""The hook under Trainer, which wraps its model for DDP only once training begins."""

import functools
import weakref
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .checkpoints import STEM, load_errors, save_errors
from .exchange import GradientExchange
from .hook import Hook, find_ddp

# Accelerate takes a model that it has prepared for evaluation to be ready for training too.
NOT_WRAPPED = (
    "If evaluate() or predict() ran before train(), Trainer has not wrapped the model, and no "
    "gradient would be exchanged at all: set eval_on_start=True instead."
)


class ExchangeCallback(TrainerCallback):
    def __init__(self, exchange: GradientExchange, trainer: Trainer) -> None:
        self.exchange, self.trainer = exchange, trainer
        self.hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        self.resumed: str | None = None

    def attach(self) -> None:
        trainer: Any = self.trainer
        if any(isinstance(each, ExchangeCallback) for each in trainer.callback_handler.callbacks):
            raise ValueError("This Trainer already quantizes its gradients.")
        train = trainer.train

        # Callbacks are not told which checkpoint a run resumes from.
        @functools.wraps(train)
        def noting_checkpoint(*arguments: Any, **options: Any) -> Any:
            given = arguments[0] if arguments else options.get("resume_from_checkpoint")
            self.resumed = get_last_checkpoint(trainer.args.output_dir) if given is True else given
            return train(*arguments, **options)

        trainer.train = noting_checkpoint
        trainer.add_callback(self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        model = find_ddp(self.trainer.model_wrapped, NOT_WRAPPED)
        if model not in self.hooked:
            Hook(self.exchange, model, self.trainer.accelerator.scaler)
            self.hooked.add(model)
        self.exchange.reset()
        if self.resumed:
            load_errors(self.exchange, self.resumed, STEM)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if not args.save_only_model and folder.is_dir():  # Hyperparameter trials save elsewhere.
            save_errors(self.exchange, folder, STEM)
