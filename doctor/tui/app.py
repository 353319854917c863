"""The screen: it draws the runner's status a few times a second, and turns keys into answers."""

import threading
import time
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll

from doctor.console.flow_view import PlainView
from doctor.flow.events import Serving
from doctor.flow.request import Listening, Request
from doctor.flow.restart import run_serve
from doctor.flow.speed.tune import run_tune
from doctor.flow.talking import Conversation
from doctor.tui import frame, pages, terminal
from doctor.tui.chat import ChatScreen
from doctor.tui.keys import Action, Key, keys
from doctor.tui.lists import listing
from doctor.tui.parts import text
from doctor.tui.runner import Runner
from doctor.tui.status import Page, Prompt, Status
from doctor.tui.widgets import Card, Palette, Picker
from engine.adapters.endpoint import Endpoint

_FRAME_SECONDS = 0.08
_KEY_NAMES = {"enter": "Enter", "escape": "Esc"}
_FAR = 10_000


def run_tui(request: Request) -> int:
    app = SetupApp(Runner(request))

    def screen() -> None:
        # Textual would print a crash with every local variable, an API key among them.
        app.error_console.quiet = True
        # Without the mouse, the terminal's own selection copies text.
        app.run(mouse=False)
        if app.return_code:
            raise app.crash or RuntimeError("the screen could not be drawn")

    code = terminal.run(app.runner, screen)
    return _tune_and_serve(request.listening) if app.wants_tuning and code == 0 else code


def _tune_and_serve(listening: Listening) -> int:
    """The trials need the server's memory, so it has stopped, and comes back with what they found."""
    view = PlainView(as_json=False)

    def flow() -> None:
        run_tune(view)
        run_serve(listening, view, model=None, context=None, flags=(), compile=True)

    return view.run(flow)


class SetupApp(App[None]):
    CSS_PATH = "setup.tcss"
    TITLE = "engine-doctor setup"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    VERTICAL_BREAKPOINTS = [(0, "-short"), (28, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c,ctrl+q,ctrl+d", "quit", priority=True)]

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.crash: Exception | None = None
        self.wants_tuning = False
        self.viewed = Page.MACHINE
        self.prompt: Prompt | None = None
        """The one on the screen. A key answers no question that the user has not yet seen."""
        self._drawn: tuple[Status, int, Page] | None = None
        self._keys: list[Key] = []
        self._hints: list[tuple[str, str]] = []
        self._asking: Prompt | None = None
        self._bar_shape: tuple[object, ...] | None = None
        self._chat: ChatScreen | None = None
        self._stopper: threading.Thread | None = None
        self._picker, self._body = Picker(), VerticalScroll(id="body", can_focus=False)
        self._cards = {name: Card(name, title, "card") for name, title in pages.TITLES.items()}
        self._parts = {name: Card(name) for name in ("brand", "hardware", "steps", "detail", "bar", "keys")}

    def compose(self) -> ComposeResult:
        yield Palette()
        yield Horizontal(self._parts["brand"], self._parts["hardware"], id="title")
        yield self._parts["steps"]
        with self._body:
            yield from self._cards.values()
            yield self._picker
            yield self._parts["detail"]
        yield self._parts["bar"]
        yield self._parts["keys"]

    def on_mount(self) -> None:
        self.console.push_theme(self.query_one(Palette).theme())
        self._parts["brand"].show(text(("✚ engine-doctor", "accent"), (" setup", "muted")))
        self.runner.start()
        self._draw_frame()
        self.set_interval(_FRAME_SECONDS, self._draw_frame)

    def _draw_frame(self) -> None:
        try:
            self._draw()
        except Exception as error:
            self.crash = error
            raise

    async def action_quit(self) -> None:
        """In a chat, Ctrl-C is for the answer, and must not take the server with it."""
        if self.screen is self._chat:
            self._chat.action_back()
        else:
            self.runner.stopping = True

    def on_key(self, event: events.Key) -> None:
        if self.runner.stopping or self.screen is self._chat:
            return
        leaps = {"pageup": -self._body.size.height // 2, "pagedown": self._body.size.height // 2}
        moves = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_FAR, "end": _FAR, **leaps}
        name = event.key.lower()
        if name in moves:
            self._move(moves[name])
        elif name in ("left", "right"):
            self._turn(-1 if name == "left" else 1)
        elif key := next((key for key in self._keys if name in key.names), None):
            self._act(key.action)
        self._draw_frame()

    def _act(self, action: Action) -> None:
        status = self.runner.status
        match action:
            case "yes" | "no" if status.prompt is self.prompt:
                self.runner.answer(action == "yes")
            case "choose" if status.prompt is self.prompt and self._picker.row.allowed:
                self.runner.answer(self._picker.cursor)
            case "choose":
                self.bell()
            case "back":
                self.runner.back()
            case "retry":
                self.runner.retry()
            case "skip":
                self.runner.skip()
            case "copy" if status.record.serving:
                self.copy_to_clipboard(status.record.serving.example)
                self.query_one("#example").border_title = f"{pages.TITLES['example']} (sent to the clipboard)"
            case "chat" if status.record.serving:
                self._open_chat(status.record.serving)
            case "tune":
                self.wants_tuning = self.runner.stopping = True
            case "detach":
                self.runner.detaching = True
            case "return":
                self._open(status, status.page)
            case "quit":
                self.runner.stopping = True

    def _open_chat(self, serving: Serving) -> None:
        endpoint = Endpoint.at(serving.url, self.runner.status.request.listening.api_key)
        if self._chat is None or self._chat.conversation.model not in serving.chat_models:
            self._chat = ChatScreen(Conversation(endpoint, serving.chat_models[0]))
            self.install_screen(self._chat, f"chat-{id(self._chat)}")
        self.push_screen(self._chat)

    def _move(self, lines: int) -> None:
        if self._picker.display:
            self._picker.move(lines)
            self._parts["detail"].show(self._picker.row.detail)
        else:
            self._body.scroll_relative(y=lines, animate=False)

    def _turn(self, direction: int) -> None:
        with self.runner.changed:
            status = self.runner.status
            reached = [page for page in Page if page <= status.page and (page != Page.MODEL or listing(status))]
            if beyond := [page for page in reached[::direction] if (page - self.viewed) * direction > 0]:
                self._open(status, beyond[0])

    def _open(self, status: Status, page: Page) -> None:
        with self.runner.changed:
            if page != self.viewed:
                self._body.scroll_home(animate=False)
            self.viewed = page
            self._parts["hardware"].show(frame.machine_line(status))
            self._parts["steps"].show(frame.steps(status, page))
            content = pages.cards(status, page)
            for name, card in self._cards.items():
                card.show(content.get(name))
            if status.chosen is not None:
                self._picker.cursor = status.chosen
            self._picker.show(listing(status) if page == Page.MODEL and "failure" not in content else None)
            self._parts["detail"].show(self._picker.row.detail if self._picker.display else None)

    def _draw(self) -> None:
        if self.screen is self._chat and (self.runner.stopping or self.runner.status.ended):
            self.pop_screen()
        if self.runner.stopping:
            self._leave()
            return
        with self.runner.changed:
            status = self.runner.status
            before, revision, page = self._drawn or (None, -1, None)
            if before is not status or revision != status.revision:
                asked = status.prompt is not None and status.prompt is not self.prompt
                if status.prompt and asked:
                    self._picker.cursor = status.prompt.row
                # The user may read an earlier page until the flow moves on, or needs them.
                follow = asked or status.ended or before is not status or page != status.page
                self.prompt, self._drawn = status.prompt, (status, status.revision, status.page)
                self._open(status, status.page if follow else self.viewed)
                if status.failure:
                    self._body.scroll_home(animate=False)
            self._draw_bar(status)
            self._draw_keys(status)

    def _draw_bar(self, status: Status) -> None:
        bar, shape = self._parts["bar"], None
        if status.activity and not status.prompt:
            width = bar.content_size.width
            shape = (status.activity.text, status.share is None, status.pace, width)
            activity = frame.activity(status.activity.text, status.share, status.pace, width, time.monotonic())
            bar.show(activity, same_size=shape == self._bar_shape)
        elif content := frame.question(status) if self.viewed == status.page else None:
            if self._asking is not status.prompt or not bar.display:
                bar.show(content)
        else:
            bar.show(None)
        self._asking, self._bar_shape = status.prompt, shape
        bar.set_class(status.prompt is not None, "asking")

    def _draw_keys(self, status: Status) -> None:
        self._keys = keys(status, self.viewed, self.runner.revisable)
        usable = [key for key in self._keys if key.action != "choose" or self._picker.row.allowed]
        *hints, last = [(_KEY_NAMES.get(key.names[0], key.names[0]), key.meaning) for key in usable]
        if self._picker.display or self._body.max_scroll_y:
            hints.append(("↑↓", "move" if self._picker.display else "scroll"))
        if status.page > Page.MACHINE:
            hints.append(("←→", "pages"))
        if self._hints != [*hints, last]:
            self._hints = [*hints, last]
            self._parts["keys"].show(frame.key_line(self._hints))

    def _leave(self) -> None:
        """The screen stays, and stays alive, until the flow has cleaned up."""
        if self._stopper is None:
            self._stopper = threading.Thread(target=self.runner.stop, daemon=True)
            self._stopper.start()
            self._parts["keys"].show(text())
        if self.runner.status.ended or not self._stopper.is_alive():
            self.exit()
        else:
            self._parts["bar"].show(frame.activity("Stopping", None, "", 0, time.monotonic()))
