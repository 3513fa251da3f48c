"""`debug.breakpoint`: a prompt for looking at values while a compiled program waits."""

import cmd
import linecache
import os
import pprint
import sys
import threading
import traceback
from typing import Any, NamedTuple

from mini_jax._base import source
from mini_jax._core import tree
from mini_jax._core.tracing import Tracer
from mini_jax._staged.callbacks import debug_callback

_one_prompt_at_a_time = threading.Lock()


class _Frame(NamedTuple):
    filename: str
    line: int
    function: str
    globals: dict[str, Any]
    locals: dict[str, Any]


class _Prompt(cmd.Cmd):
    prompt = "(mjdb) "

    def __init__(self, frames: list[_Frame], stdin: Any = None, stdout: Any = None, completekey: str = "tab") -> None:
        super().__init__(completekey, stdin, stdout)
        self.use_rawinput = stdin is None
        self.frames, self.depth = frames, 0

    def say(self, text: str) -> None:
        self.stdout.write(text + "\n")

    def show(self, expression: str, form: Any) -> None:
        frame = self.frames[self.depth]
        try:
            self.say(form(eval(expression, frame.globals | frame.locals)))
        except Exception as error:
            self.say("".join(traceback.format_exception_only(error)).rstrip())

    def default(self, line: str) -> None:
        self.show(line, repr)

    def do_p(self, expression: str) -> None:
        """p EXPRESSION: prints its value. A bare expression does the same."""
        self.show(expression, repr)

    def do_pp(self, expression: str) -> None:
        """pp EXPRESSION: pretty-prints its value."""
        self.show(expression, pprint.pformat)

    def do_list(self, _: str) -> None:
        """l(ist): shows the source around the current line."""
        frame = self.frames[self.depth]
        self.say(f"> {frame.filename}({frame.line})")
        for number in range(max(frame.line - 4, 1), frame.line + 4):
            if text := linecache.getline(frame.filename, number, frame.globals):
                self.say(f"{'->' if number == frame.line else '  '}  {text.rstrip()}")

    def do_up(self, _: str) -> None:
        """u(p): moves to the caller."""
        self.depth = min(self.depth + 1, len(self.frames) - 1)
        self.do_list("")

    def do_down(self, _: str) -> None:
        """d(own): moves back towards the breakpoint."""
        self.depth = max(self.depth - 1, 0)
        self.do_list("")

    def do_where(self, _: str) -> None:
        """w(here), bt: shows the calls that led here."""
        for frame in reversed(self.frames):
            self.say(f'  File "{frame.filename}", line {frame.line}, in {frame.function}')

    def do_continue(self, _: str) -> bool:
        """c(ontinue): lets the program go on."""
        return True

    def do_quit(self, _: str) -> None:
        """q(uit): ends the process."""
        self.stdout.flush()
        os._exit(1)  # This may be one of XLA's threads, where an exception would only fail the computation.

    do_l, do_u, do_d, do_w, do_bt, do_q = do_list, do_up, do_down, do_where, do_where, do_quit
    do_c = do_cont = do_EOF = do_continue


def _traced_part(value: Any) -> Any:
    """Returns a variable if it holds tracers that can still be evaluated, and otherwise None."""
    try:
        tracers = [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tracer)]
    except Exception:  # Any object may be a local variable, including one that is half built.
        return None
    return value if tracers and not any(tracer._trace.dead for tracer in tracers) else None


def breakpoint(
    *,
    backend: str | None = None,
    filter_frames: bool = True,
    num_frames: int | None = None,
    ordered: bool = False,
    token: Any = None,
    **kwargs: Any,
) -> Any:
    """Stops the program here when it runs, with a prompt like pdb's that shows the values of traced variables.

    Args:
        backend: "cli", the only one.
        filter_frames: Leaves out mini_jax's own frames.
        num_frames: How many frames to capture, from the innermost.
        token: Any pytree; it is returned, and the stop comes after it has been computed.
        kwargs: `stdin` and `stdout` for the prompt.
    """
    if backend not in (None, "cli"):
        raise ValueError(f"debug.breakpoint has only the backend 'cli', not {backend!r}.")
    frames = [
        _Frame(frame.f_code.co_filename, line, frame.f_code.co_name, frame.f_globals, dict(frame.f_locals))
        for frame, line in traceback.walk_stack(sys._getframe(1))
        if not (filter_frames and source.is_library[frame.f_code.co_filename])
    ][:num_frames]
    traced = [
        {name: value for name, value in frame.locals.items() if _traced_part(value) is not None} for frame in frames
    ]
    frames = [
        frame._replace(locals={k: v for k, v in frame.locals.items() if k not in own})
        for frame, own in zip(frames, traced)
    ]

    def stop(values: list[dict[str, Any]], _: Any) -> None:
        with _one_prompt_at_a_time:
            filled = [frame._replace(locals=frame.locals | own) for frame, own in zip(frames, values)]
            _Prompt(filled, **kwargs).cmdloop("Stopped at debug.breakpoint. Type help for the commands.")

    debug_callback(stop, (traced, token), {}, ordered)
    return token
