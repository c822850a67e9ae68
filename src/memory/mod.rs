//! The one budget for what requests in flight hold, and the container's limit behind it.
//!
//! As the budget fills, reads and windows shrink and optional work is skipped. Nothing is refused
//! for the budget's sake: that takes `Pressure`, which is measured.

mod budget;
mod buffer;
mod cgroup;

pub use budget::{
    BUDGET, OptionalWork, Promise, Reservation, SMALL_BYTES, has_room_for, read_size, window_size,
};
pub use buffer::{HeldBytes, reserved};
pub use cgroup::{Cgroup, Pressure};
