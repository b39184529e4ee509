"""`OffloadedAdamW`: torch's AdamW, as its callers see it, over a store."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from moorage.errors import BadInputError, OffloadError
from moorage.offload import settings
from moorage.offload.layout import PEAK
from moorage.offload.shards import local_of
from moorage.offload.store import Store
from moorage.offload.tenancy import Entries, Tenancy, step_of
from moorage.offload.work import Terms, Update

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_CLOSED = "this optimizer is closed"

Folder = str | os.PathLike[str]


class OffloadedAdamW(torch.optim.AdamW):
    """AdamW with FP32 state that lives in a cache of fixed size and on disks.

    paths: folders on the disks to use; by default the site's, or else a temporary folder.
    host_cache: the most host memory for the state, such as "8G".
    device_share: the share of a GPU's parameters that it updates itself; by default, what is
        fastest. The other arguments are AdamW's; `foreach` and `fused` change nothing.
    """

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        paths: Iterable[Folder] | Folder | None = None,
        host_cache: str | int = "256M",
        device_share: float | None = None,
    ) -> None:
        if capturable or differentiable:
            raise BadInputError(
                "a step that reads from disks cannot be capturable or differentiable"
            )
        self._settings = settings.checked(paths, host_cache, device_share)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._open()

    @property
    def placement(self) -> dict[str, int]:
        """The bytes of state in `"host_cache"`, and on each path."""
        return self._tenancy.store.placement()

    def close(self) -> None:
        """Give the memory and the disk space back now, and lose the state."""
        self._tenancy.store.close(_CLOSED)
        self._lost = _CLOSED

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check()
        groups = {p: group for group in self.param_groups for p in group["params"]}
        active = [parameter for parameter in groups if parameter.grad is not None]
        for parameter in active:
            _check_parameter(parameter)
        with torch.inference_mode(False), torch.no_grad():
            self._house(groups, active)
            updates = [self._update_of(parameter, groups[parameter]) for parameter in active]
            counts = [self.state[parameter]["step"] for parameter in active]

            def commit() -> None:
                for parameter, update, count in zip(active, updates, counts, strict=True):
                    count.fill_(update.terms.step)
                    torch.autograd.graph.increment_version(parameter)

            self._tenancy.store.step(updates, commit)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Its tensors hold no memory, and show the live state, as AdamW's do."""
        self._check()
        found = super().state_dict()
        return found | {"state": {key: dict(entries) for key, entries in found["state"].items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch would first cast the state to its parameter's dtype, and copy all of it."""
        self._reopen_if_lost()
        housed: dict[torch.Tensor, Entries] = {}

        def take(_: object, saved: dict[str, Any]) -> dict[str, Any] | None:
            sizes = [len(group["params"]) for group in saved["param_groups"]]
            if sizes != [len(group["params"]) for group in self.param_groups]:
                return None  # Torch says what is wrong.
            housed.update(self._house_saved(saved))
            return saved | {"state": {}}

        def put(_: object) -> None:
            self.state.update(housed)
            self._tenancy.evict_all_but(housed)
            self._lost = ""

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.register_load_state_dict_pre_hook(take))
            hooks.enter_context(self.register_load_state_dict_post_hook(put, prepend=True))
            super().load_state_dict(state_dict)

    def __moorage_rooms__(self, wanted: Mapping[torch.Tensor, Iterable[str]]) -> dict[Any, Any]:
        """For a restore: by parameter, the tensors that take the saved ones of these names."""
        self._reopen_if_lost()
        return self._tenancy.rooms_for({p: PEAK in names for p, names in wanted.items()})

    def __getstate__(self) -> dict[str, Any]:
        self._check()
        return super().__getstate__() | {"_settings": self._settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_settings" in state:
            self._open()

    def _open(self, lost: str = "") -> None:
        self._tenancy = Tenancy(Store(self._settings))
        # Why the last store was given up, until a state has been loaded into this one.
        self._lost = lost

    def _check(self) -> None:
        if self._lost:
            raise OffloadError(self._lost)
        self._tenancy.store.check()

    def _reopen_if_lost(self) -> None:
        if self._lost == _CLOSED:
            raise OffloadError(_CLOSED)
        with contextlib.suppress(OffloadError):
            self._tenancy.store.check()
        if fault := self._tenancy.store.fault:
            self._tenancy.store.close(fault)
            self._open(fault)

    def _house(self, groups: dict[torch.Tensor, Any], active: list[torch.Tensor]) -> None:
        """Also takes in whatever the job has put into `state`, or has taken out."""
        tenants = dict.fromkeys([*(p for p in groups if self.state.get(p)), *active])
        self.state.update(
            self._tenancy.house((p, groups[p]["amsgrad"], self.state.get(p, {})) for p in tenants)
        )
        self._tenancy.evict_all_but([*tenants, *(p for p, found in self.state.items() if found)])

    def _house_saved(self, saved: dict[str, Any]) -> dict[torch.Tensor, Entries]:
        tenants = {}
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
                raise BadInputError(
                    f"the saved groups have no {min(missing)!r}, so are not AdamW's"
                )
            for key, parameter in zip(group["params"], live["params"], strict=True):
                if entries := saved["state"].get(key):
                    tenants[parameter] = parameter, bool(group.get("amsgrad")), entries
        with torch.inference_mode(False), torch.no_grad():
            stayed = {p: Entries({**e, "step": step_of(e)}) for p, _, e in tenants.values()}
            return stayed | self._tenancy.house(tenants.values())

    def _update_of(self, parameter: torch.Tensor, group: dict[str, Any]) -> Update:
        entries = self.state[parameter]
        if not (isinstance(entries["step"], torch.Tensor) and entries["step"].is_cpu):
            entries["step"] = step_of(entries)
        beta1, beta2 = map(float, group["betas"])
        terms = Terms(
            float(entries["step"] + 1),
            float(group["lr"]),
            beta1,
            beta2,
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(group["maximize"]),
        )
        weights, gradient = (local_of(t, parameter).detach() for t in (parameter, parameter.grad))
        return Update(self._tenancy.homes[parameter], weights, gradient, terms)


def _check_parameter(parameter: Any) -> None:
    if parameter.grad.layout != torch.strided:
        fault = "has a sparse gradient; give it to SparseAdam"
    elif parameter.dtype not in _DTYPES or parameter.grad.dtype not in _DTYPES:
        fault = f"is {parameter.dtype} with a {parameter.grad.dtype} gradient; only float32, "
        fault += "bfloat16 and float16 can be offloaded"
    elif parameter.device.type not in ("cpu", "cuda"):
        fault = f"is on {parameter.device}; only the CPU and CUDA are supported"
    else:
        return
    raise BadInputError(f"a parameter of the shape {tuple(parameter.shape)} {fault}")
