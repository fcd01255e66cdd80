"""The service's outputs in the state directory, and the clock that timestamps them."""

import logging

from edgeexit.config.settings import Config
from edgeexit.service.clock import WallClock
from edgeexit.storage.database import EventDatabase
from edgeexit.storage.snapshots import SNAPSHOT_DIRECTORY_NAME, SnapshotStore

log = logging.getLogger(__name__)


class Storage:
    """Opens the log and the snapshot store of `config.state_dir`."""

    def __init__(self, config: Config, clock: WallClock) -> None:
        self.clock = clock
        self.database = EventDatabase(config.state_dir, config.log.max_mb)
        self.database.set_clock(clock.state)
        self.snapshots = SnapshotStore(
            config.state_dir / SNAPSHOT_DIRECTORY_NAME, self.database.count_dropped
        )

    def poll_clock(self) -> float:
        """Apply a clock correction to the log, and return the seconds to add to other records."""
        previous_state = self.clock.state
        if shift_s := self.clock.poll():
            log.info("The clock was set by %+.0f s. Earlier timestamps are corrected.", shift_s)
        if self.clock.state != previous_state:
            self.database.set_clock(self.clock.state)
        return shift_s

    def run_maintenance(self) -> None:
        """Run one short batch of pending work, such as retention."""
        self.database.poll()
        self.snapshots.poll()

    def close(self) -> None:
        self.database.close()
