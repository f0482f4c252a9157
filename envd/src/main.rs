fn main() -> std::process::ExitCode {
    eip_envd::main()
}
