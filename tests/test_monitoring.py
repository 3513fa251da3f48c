"""Listening to events, and listing live arrays."""

import gc

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import monitoring

KINDS = {
    "event": ("record_event", "register_event_listener", ()),
    "event_duration": ("record_event_duration_secs", "register_event_duration_secs_listener", (0.5,)),
    "event_time_span": ("record_event_time_span", "register_event_time_span_listener", (1.0, 2.0)),
    "scalar": ("record_scalar", "register_scalar_listener", (3,)),
}

pytestmark = pytest.mark.usefixtures("stores_every_executable")


@pytest.fixture(autouse=True)
def no_listeners_left():
    yield
    monitoring.clear_event_listeners()


@pytest.mark.parametrize("kind", KINDS)
def test_a_listener_hears_its_own_kind_while_registered(kind):
    heard = []

    def listener(*args, **kwargs):
        heard.append((args, kwargs))

    def record_all():
        for name, (record, _, values) in KINDS.items():
            getattr(monitoring, record)(name, *values, self="job")

    unregister = getattr(monitoring, f"unregister_{kind}_listener")
    getattr(monitoring, KINDS[kind][1])(listener)
    record_all()
    unregister(listener)
    record_all()
    assert heard == [((kind, *KINDS[kind][2]), {"self": "job"})]
    with pytest.raises(AssertionError, match="not registered"):
        unregister(listener)


def test_a_listener_that_leaves_does_not_hide_the_next():
    heard = []
    monitoring.register_event_listener(once := lambda event: monitoring.unregister_event_listener(once))
    monitoring.register_event_listener(heard.append)
    monitoring.record_event("a")
    monitoring.clear_event_listeners()
    monitoring.record_event("b")
    assert heard == ["a"]


def test_compiling_records_each_stage_once():
    stages, cache = [], []
    monitoring.register_event_duration_secs_listener(lambda event, seconds, fun_name: stages.append((event, fun_name)))
    monitoring.register_event_listener(cache.append)

    def monitored(x):
        return x + 1

    fun = jax.jit(monitored)
    fun(1.0), fun(2.0)
    assert [(event.rpartition("/")[2], name.removeprefix("jit_")) for event, name in stages] == [
        (f"{stage}_duration", "monitored") for stage in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
    ]
    fun.clear_cache()
    fun(1.0)
    assert len(cache) == 2 and cache[1] == "/jax/compilation_cache/cache_hits"


@pytest.mark.parametrize("size", [3, 50_000])
def test_live_arrays(size):
    def count():
        return sum(x.shape == (size, 7) for x in jax.live_arrays())

    x, y = jnp.asarray(np.ones((size, 7))), jax.device_put(np.ones((size, 7)), jax.devices()[-1])
    assert count() == 2 and any(found is x for found in jax.live_arrays("cpu"))
    x.delete()
    assert count() == 1
    del y
    gc.collect()
    assert count() == 0
