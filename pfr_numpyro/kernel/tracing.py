"""Running a user's model at given values, and seeing its sites and our blocks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from pfr_numpyro.kernel.blocks import ANNOUNCEMENT, TAG, Block, Site

type Message = dict[str, Any]
type Values = dict[str, Array]


class Trace(Messenger):
    """One run of a model: its blocks in order, its sites by name, and which came with their values."""

    def __init__(self, facts: Sequence[Mapping], dropped: Collection[str]) -> None:
        super().__init__()
        self.facts, self.dropped = facts, dropped
        self.blocks: list[Block] = []
        self.samples: dict[str, Message] = {}
        self.deterministic: Values = {}
        self.fixed: set[str] = set()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == ANNOUNCEMENT:
            msg["value"].facts |= self.facts[len(self.blocks)] if self.facts else {}
            self.blocks.append(msg["value"])
        elif msg["type"] == "sample":
            # NumPyro's scan and cond send their sites again, with the values that they were given.
            if msg["is_observed"] or (msg["value"] is not None and not in_control_flow(msg)):
                self.fixed.add(msg["name"])
            if msg["name"] in self.dropped:
                msg["fn"] = msg["fn"].mask(False)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            if msg["name"] in self.samples:
                raise ValueError(
                    f"Two sites are named {msg['name']!r}. Put each model function that is called more "
                    'than once under its own handlers.scope(prefix=..., divider=".").'
                )
            self.samples[msg["name"]] = msg
        elif msg["type"] == "deterministic":
            self.deterministic[msg["name"]] = msg["value"]

    def site(self, msg: Message) -> Site | None:
        """Our statement behind a message, if one of this run's blocks made it."""
        site = msg.get("infer", {}).get(TAG)
        return site if site is not None and site.block in self.blocks else None

    def intact_site(self, name: str) -> Site | None:
        """The same, if no handler changed its density or what the model function got back."""
        msg = self.samples[name]
        site = self.site(msg)
        if site is None or msg["scale"] is not None or msg["value"] is not site.value:
            return None
        same = unwrapped(msg["fn"]) is unwrapped(site.fn) and np.shape(site.value) == site.fn.shape()
        return site if same else None

    def log_probability(self, name: str) -> Array:
        msg = self.samples[name]
        log_prob = msg["fn"].log_prob(msg["value"])
        return (log_prob if msg["scale"] is None else msg["scale"] * log_prob).sum()


@dataclass(frozen=True)
class Program:
    """A model with its arguments, and what each of its blocks has read from the data."""

    model: Callable
    args: tuple
    kwargs: Mapping[str, Any]
    facts: Sequence[Mapping[str, Any]] = ()

    def run(
        self,
        values: Mapping[str, Array],
        key: Array | None = None,
        *,
        choose: Callable[[Trace, Message], Array | None] | None = None,
        dropped: Collection[str] = (),
    ) -> Trace:
        """A latent site without a value gets the one that ``choose`` gives it, or else a draw."""
        trace = Trace(self.facts, dropped)

        def chosen(msg: Message) -> Array | None:
            return choose(trace, msg) if choose and msg["type"] == "sample" and msg["value"] is None else None

        seed = handlers.seed(rng_seed=jax.random.key(0) if key is None else key)
        with handlers.substitute(substitute_fn=chosen), seed, handlers.substitute(data=dict(values)), trace:
            self.model(*self.args, **self.kwargs)
        return trace


def in_control_flow(msg: Message) -> bool:
    return msg.get("_control_flow_done", False)


def unwrapped(fn: dist.Distribution) -> dist.Distribution:
    """A distribution without the layers that only give it a shape."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn
