//! The async runtime that the HTTP server runs on.

/// The workers are few, as the cores belong to the engine. The server bounds its own blocking threads.
pub fn for_server() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(16 << 20)
        .enable_all()
        .build()
}
