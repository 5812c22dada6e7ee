//! What a person sees at a terminal, and what their shell gets.

use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

/// A tmux server of its own, with one window.
struct Terminal(TempDir);

impl Terminal {
    fn open(columns: usize, variables: &str, arguments: &str) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let command = format!(
            "env -u NO_COLOR {variables} {} {arguments}; echo ended; sleep 300",
            provided("BINARY").display()
        );
        terminal.tmux(&["new-session", "-d", "-x", &columns.to_string(), "-y", "100", &command]);
        terminal
    }

    fn tmux(&self, words: &[&str]) -> String {
        Outcome::of(Command::new("tmux").arg("-u").arg("-S").arg(self.0.path().join("socket")).args(words))
            .stdout
    }

    /// Lines that the terminal had to break are joined again.
    fn wait_for(&self, text: &str) -> String {
        let screen = || self.tmux(&["capture-pane", "-p", "-J"]);
        wait_until(text, || screen().contains(text));
        screen()
    }

    fn has_colour(&self) -> bool {
        self.tmux(&["capture-pane", "-p", "-e"]).contains("\x1b[")
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn a_finding_is_told_as_it_opens_and_is_withdrawn_above_a_status_line_that_the_report_replaces() {
    needs_tracing!();
    let job = python_job("fills_until_told.py", &[]);
    let terminal =
        Terminal::open(160, "", &format!("-p {} --steps 99999 --step-on '{STEP_LINES}'", job.pid()));
    terminal.wait_for(" of 99999, ");
    let site =
        format!("leak at fills_until_told.py:{} (heap): ", marked_line("fills_until_told.py", "# kept"));
    terminal.wait_for(&format!("{site}+5 KB"));
    job.proceed();
    terminal.wait_for("memtrace: withdrawn after ");
    terminal.tmux(&["send-keys", "C-c"]);
    let screen = terminal.wait_for("Levelled off");
    assert!(
        screen.matches(&site).count() == 2 && !screen.contains("LEAK") && !screen.contains(" of 99999, "),
        "{screen}"
    );
}

#[test]
fn a_report_fits_a_narrow_terminal_and_has_colour_only_where_it_is_wanted() {
    let (arguments, piped) =
        (format!("report {}", fixture("v1-leaks").display()), report(&fixture("v1-leaks"), &[""; 0]).stdout);
    assert!(!piped.contains('\x1b') && piped.lines().any(|line| line.len() > 100));
    for (variables, has_colour) in [("", true), ("NO_COLOR=1", false)] {
        let terminal = Terminal::open(50, variables, &arguments);
        let screen = terminal.wait_for("\nended");
        assert!(screen.lines().all(|line| line.trim_end().chars().count() <= 50), "{screen}");
        assert!(screen.split_whitespace().eq(piped.split_whitespace().chain(["ended"])), "{screen}");
        assert_eq!(terminal.has_colour(), has_colour);
    }
}

#[test]
fn the_shell_completes_commands_and_flags_and_the_manual_has_them_all() {
    let in_shell =
        |shell, script| Outcome::of(Command::new(shell).args(["-c", script]).arg(provided("BINARY")));
    let complete = r#"source <("$0" completions bash); COMP_WORDS=(memtrace report --base) COMP_CWORD=2
        _memtrace memtrace --base report; echo "${COMPREPLY[@]}""#;
    assert_eq!(in_shell("bash", complete).stdout, "--baseline\n");
    assert_eq!(
        in_shell("bash", r#""$0" completions zsh | grep -c -e --record && "$0" completions zsh | zsh -n"#)
            .status,
        Some(0)
    );
    let manual = in_shell("bash", r#""$0" manpage | groff -man -Tascii -P-cbou -ww -rHY=0"#);
    assert_eq!(manual.stderr, "");
    for command in ["attach", "run", "report", "doctor"] {
        let help = Outcome::of(memtrace().args([command, "--help"])).stdout;
        let mut flags = help.split([' ', ',', '.', ']', '\n']).filter(|word| word.starts_with("--"));
        assert!(flags.all(|flag| manual.stdout.contains(flag)), "{command}: {}", manual.stdout);
        assert!(manual.stdout.contains(&format!("MEMTRACE {}", command.to_uppercase())));
    }
    // memleak's interval and count must not be taken for processes.
    assert_eq!(Outcome::of(memtrace().args(["-p", "4194304", "4194305"])).status, Some(2));
}
