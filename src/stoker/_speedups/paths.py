"""A fast path's standing: whether it has passed its checks against the installed library."""

from collections.abc import Callable

from stoker._speedups import scope

CHECKED_FIRST = 2  # Uses in each process that are all compared with the library's result.
CHECKED_EVERY = 251  # After those. A prime, so that no pattern in the data keeps clear of it.

switched_off: dict[str, str] = {}  # The warning for each path that is off in this process.


class FastPath:
    """One kind of shortcut. `self_test` compares it with the library on made-up inputs."""

    def __init__(
        self, name: str, library: str, self_test: Callable[[], bool] | None = None
    ) -> None:
        self.name = name
        self._library = library
        self._self_test = self_test
        self._uses = 0

    def is_on(self) -> bool:
        """Whether it may be used. If not, the current sample notes that."""
        if (self_test := self._self_test) is not None:
            if self.name not in switched_off:
                self._run(self_test)
            self._self_test = None
        if self.name in switched_off:
            scope.decline(f"{self.name} is switched off")
            return False
        return True

    def _run(self, self_test: Callable[[], bool]) -> None:
        try:
            with scope.libraries_alone():
                if not self_test():
                    self.switch_off()
        except Exception as error:
            self.switch_off(f"failed its check against the installed {self._library} ({error!r})")

    def is_due(self) -> bool:
        """Count a use, and say whether its result must be compared with the library's."""
        self._uses += 1
        return self._uses <= CHECKED_FIRST or not self._uses % CHECKED_EVERY

    def switch_off(self, fault: str | None = None) -> None:
        fault = fault or f"gave another result than the installed {self._library}"
        switched_off.setdefault(
            self.name,
            f'The speedup "{self.name}" {fault}, so it is switched off, and {self._library} '
            "does that work instead.",
        )
        scope.decline(f"{self.name} is switched off")
