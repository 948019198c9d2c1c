//! Lets a single-threaded runtime make a blocking call that nearly always returns at once, such as a
//! write to the page cache. That saves the context switches of `spawn_blocking`, which cost more
//! than such a call. If one does block, a new thread takes over the runtime.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

/// A call that blocks holds up the runtime for at most twice this long.
const MONITOR_TICK: Duration = Duration::from_millis(25);
/// After a call that took this long, calls go to blocking threads for a while.
const SLOW_CALL: Duration = Duration::from_millis(5);
const PAUSE_AFTER_SLOW_CALL: Duration = Duration::from_secs(2);
/// How long the shutdown waits for the task that is running.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

static INSTALLED: OnceLock<Arc<InlineIo>> = OnceLock::new();

/// Makes the call, and returns what delivers its result. That part runs inside the runtime, where
/// waking a task takes no system call.
type Call = Box<dyn FnOnce() -> Delivery + Send>;
type Delivery = Box<dyn FnOnce() + Send>;

struct InlineIo {
    /// The driver has it borrowed while it runs tasks, and not during a call.
    runtime: RwLock<Option<Runtime>>,
    state: Mutex<State>,
    monitor: Condvar,
}

#[derive(Default)]
struct State {
    /// There is one call at a time, so at most one thread is lost to it.
    queued: Option<Call>,
    is_running: bool,
    calls: u64,
    paused_until: Option<Instant>,
    /// The number of the thread that drives the runtime.
    driver: u64,
    driver_waker: Option<Waker>,
    monitor_is_idle: bool,
    is_stopped: bool,
}

/// Drives `runtime` on a thread of its own until `work` ends, and then shuts it down. `work` has
/// the calling thread to itself, so no call can block it.
pub fn block_on<T>(runtime: Runtime, work: impl Future<Output = T>) -> io::Result<T> {
    let handle = runtime.handle().clone();
    let inline = InlineIo::start(runtime)?;
    let _ = INSTALLED.set(inline.clone());
    let done = handle.block_on(work);
    inline.stop();
    Ok(done)
}

/// Makes `call` inline under [`block_on`] if that is safe, and else on a blocking thread.
pub fn spawn<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    spawn_on(INSTALLED.get(), call)
}

fn spawn_on<T: Send + 'static>(
    inline: Option<&Arc<InlineIo>>,
    call: impl FnOnce() -> T + Send + 'static,
) -> oneshot::Receiver<T> {
    let (sender, result) = oneshot::channel();
    let call: Call = Box::new(move || {
        let value = call();
        Box::new(move || drop(sender.send(value)))
    });
    let refused = match inline {
        Some(inline) => inline.submit(call).err(),
        None => Some(call),
    };
    if let Some(call) = refused {
        tokio::task::spawn_blocking(move || call()());
    }
    result
}

impl InlineIo {
    fn start(runtime: Runtime) -> io::Result<Arc<Self>> {
        let inline = Arc::new(Self {
            runtime: RwLock::new(Some(runtime)),
            state: Mutex::default(),
            monitor: Condvar::new(),
        });
        inline.start_driver(&mut inline.state.lock())?;
        let monitored = inline.clone();
        (thread::Builder::new().name("io-monitor".into())).spawn(move || monitored.monitor())?;
        Ok(inline)
    }

    /// Drops every task, so that their guards end what they started.
    fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        state.driver_waker.take().into_iter().for_each(Waker::wake);
        self.monitor.notify_one();
        drop(state);
        let runtime = (self.runtime.try_write_for(STOP_TIMEOUT)).and_then(|mut held| held.take());
        runtime.into_iter().for_each(Runtime::shutdown_background);
    }

    fn submit(&self, call: Call) -> Result<(), Call> {
        let mut state = self.state.lock();
        (state.paused_until).take_if(|until| *until <= Instant::now());
        if state.queued.is_some() || state.is_running || state.paused_until.is_some() {
            return Err(call);
        }
        state.queued = Some(call);
        state.driver_waker.take().into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Any earlier driver ends once its call returns.
    fn start_driver(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let (inline, number) = (self.clone(), state.driver + 1);
        thread::Builder::new().spawn(move || inline.drive(number))?;
        state.driver = number;
        Ok(())
    }

    /// Leaves the runtime for each call, so that another thread can enter it meanwhile.
    fn drive(&self, number: u64) {
        let mut delivery: Delivery = Box::new(|| ());
        while self.state.lock().driver == number {
            let next = async {
                delivery();
                self.next_call().await
            };
            let call = (self.runtime.read().as_ref()).and_then(|runtime| runtime.block_on(next));
            let Some(call) = call else { return };
            let began = Instant::now();
            delivery = call();
            let (ended, mut state) = (Instant::now(), self.state.lock());
            state.is_running = false;
            state.paused_until =
                (ended - began > SLOW_CALL).then_some(ended + PAUSE_AFTER_SLOW_CALL);
        }
        delivery();
    }

    /// Gives `None` at the shutdown.
    async fn next_call(&self) -> Option<Call> {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.is_stopped {
                return Poll::Ready(None);
            }
            let Some(call) = state.queued.take() else {
                state.driver_waker = Some(cx.waker().clone());
                return Poll::Pending;
            };
            (state.is_running, state.calls) = (true, state.calls + 1);
            if std::mem::take(&mut state.monitor_is_idle) {
                self.monitor.notify_one();
            }
            Poll::Ready(Some(call))
        })
        .await
    }

    fn monitor(self: &Arc<Self>) {
        let (mut state, mut taken_over) = (self.state.lock(), 0);
        while !state.is_stopped {
            let before = state.calls;
            self.monitor.wait_for(&mut state, MONITOR_TICK);
            if state.calls != before || state.is_stopped {
                continue;
            }
            if !state.is_running {
                state.monitor_is_idle = true;
                self.monitor.wait(&mut state);
            } else if taken_over != before && self.start_driver(&mut state).is_ok() {
                taken_over = before;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::runtime::{Builder, Handle};

    use super::*;

    fn start() -> (Arc<InlineIo>, Handle) {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        (InlineIo::start(runtime).unwrap(), handle)
    }

    #[test]
    fn a_call_is_made_inline_and_returns_its_result() {
        let (inline, handle) = start();
        let result = handle.block_on(async { spawn_on(Some(&inline), || 7).await });
        assert_eq!((result, inline.state.lock().calls), (Ok(7), 1));
        inline.stop();
    }

    #[test]
    fn tasks_timers_and_other_calls_go_on_while_a_call_blocks() {
        let (inline, handle) = start();
        for round in 1..=3 {
            inline.state.lock().paused_until = None;
            let inline = inline.clone();
            let task = handle.spawn(async move {
                let ((thaw, frozen), (enter, entered)) = (mpsc::channel(), oneshot::channel());
                let blocked = spawn_on(Some(&inline), move || (enter.send(()), frozen.recv()));
                entered.await.unwrap();
                tokio::time::sleep(2 * SLOW_CALL).await;
                assert_eq!(spawn_on(Some(&inline), || 7).await, Ok(7));
                thaw.send("done").unwrap();
                assert_eq!(blocked.await, Ok((Ok(()), Ok("done"))));
                let state = inline.state.lock();
                assert_eq!((state.calls, state.paused_until.is_some()), (round, true));
            });
            handle.block_on(task).unwrap();
        }
        inline.stop();
    }

    #[test]
    fn the_shutdown_drops_the_tasks_even_while_a_call_blocks() {
        let (inline, handle) = start();
        let (guard, (thaw, frozen), (enter, entered)) =
            (Arc::new(()), mpsc::channel::<()>(), mpsc::channel());
        let (held, own) = (guard.clone(), inline.clone());
        handle.spawn(async move {
            let _held = held;
            spawn_on(Some(&own), move || (enter.send(()), frozen.recv())).await
        });
        entered.recv().unwrap();
        inline.stop();
        assert_eq!(Arc::strong_count(&guard), 1);
        drop(thaw);
    }
}
