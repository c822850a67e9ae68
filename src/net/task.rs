//! Background work that lasts as long as its owner.

use tokio_util::task::AbortOnDropHandle;

pub type Task = AbortOnDropHandle<()>;

/// Runs `work` on the calling thread until the result is dropped.
pub fn spawn_owned(work: impl Future<Output = ()> + 'static) -> Task {
    AbortOnDropHandle::new(tokio::task::spawn_local(work))
}
