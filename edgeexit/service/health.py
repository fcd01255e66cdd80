"""The registry of the components' current errors, which the status reports as `problems`."""

import logging
import time
from collections.abc import Callable

from edgeexit.service.observer import ObserverGroup

log = logging.getLogger(__name__)


class HealthRegistry:
    """Polls the registered components, then each observer's `component_errors`, and logs new ones.

    Call `poll` from the loop's thread. Any thread may read the attributes.
    """

    def __init__(self, group: ObserverGroup) -> None:
        self.errors: dict[str, str] = {}
        """The error message of each component that has one, in the order of registration."""
        self.last_poll_time = time.monotonic()
        """The loop's heartbeat, from `time.monotonic`."""
        self._group = group
        self._checks: dict[str, Callable[[], str | None]] = {}
        self._unlogged_components: set[str] = set()

    def register_component(
        self, component: str, get_error: Callable[[], str | None], should_log: bool = True
    ) -> None:
        """Add a check. Pass `should_log=False` if `component` logs its own errors."""
        self._checks[component] = get_error
        if not should_log:
            self._unlogged_components.add(component)

    def poll(self) -> None:
        """Update `errors`. The dictionary is replaced, never modified."""
        self.last_poll_time = time.monotonic()
        results = {component: get_error() for component, get_error in self._checks.items()}
        for observer in self._group.observers:
            results |= observer.component_errors
        errors = {component: error for component, error in results.items() if error}
        for component, error in errors.items():
            if error != self.errors.get(component) and component not in self._unlogged_components:
                log.warning("%s", error)
        self.errors = errors
