fn main() -> std::process::ExitCode {
    webhook_tap::main()
}
