"""How arrays lie on devices. Today each array lies whole on one device."""

from mini_jax._core.devices import Sharding, SingleDeviceSharding
