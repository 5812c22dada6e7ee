fn main() -> std::process::ExitCode {
    memtrace::main()
}
