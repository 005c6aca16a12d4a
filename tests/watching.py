"""Looking into prepared passes as they run."""

import contextlib
from unittest import mock

from gemsattn.backends import launches_of
from gemsattn.ops import plan, prepared
from gemsattn.ops.binding import bind, binding_of
from gemsattn.ops.flat_call import TENSOR_NAMES, flatten
from gemsattn.runtime.device import INTERPRETER
from gemsattn.runtime.passes import PassBuilder


@contextlib.contextmanager
def preparing_anew(*patches):
    """No pass that was prepared without the patches runs inside, and none that was prepared with them runs after."""
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        prepared.forget()
        stack.callback(prepared.forget)
        yield


def around_launches(wrapper):
    """Has `wrapper(launch, run)` stand in for each launch that runs, in any thread."""
    prepare = PassBuilder._launch_step

    def wrapped(builder, number, launch):
        step = prepare(builder, number, launch)
        return lambda *call: wrapper(launch, lambda: step(*call))

    return preparing_anew(mock.patch.object(PassBuilder, "_launch_step", wrapped))


@contextlib.contextmanager
def launched():
    """Collects the launches that run."""
    launches = []
    with around_launches(lambda launch, run: (launches.append(launch), run())):
        yield launches


def names(launches):
    return [launch.kernel.fn.__name__ for launch in launches]


def separate_scratch():
    """Gives each piece of the workspace an allocation of its own, whose bounds can be watched."""
    return mock.patch.object(PassBuilder, "scratch", PassBuilder.result)


def named(tensor):
    """The tensor as a backend sees it."""
    return PassBuilder([tensor], tensor.device, INTERPRETER).ref(0)


def with_names(params):
    """The call as a backend sees it."""
    tensors = flatten(params).tensors
    return bind(PassBuilder(tensors, params.q.device, INTERPRETER), params, binding_of(TENSOR_NAMES, tensors))


def with_all_backends():
    """A patch under which the planner takes any backend that a rule names, whatever the device."""
    return mock.patch.object(plan, "load_backend", lambda name, device: launches_of(name))
