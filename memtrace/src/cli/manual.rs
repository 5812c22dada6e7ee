//! What memtrace says of itself: completions, the manual page and the report's schema.

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

use super::arguments::Arguments;
use super::output::print;
use crate::report::Report;

const LAST_SECTIONS: &str = r".SH EXIT STATUS
0 done, 1 failed, 2 wrong usage, 3 a leak with \-\-fail\-on\-leak. run passes on a failing command's status.
.SH ENVIRONMENT
.TP
.B NO_COLOR
No colours.
.TP
.B MEMTRACE_LOG
A log filter such as debug, for bug reports.
.TP
.B MEMTRACE_BTF
A BTF file for the running kernel.
";

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "memtrace", &mut script);
    print(&script).map(|()| 0)
}

/// One page, with a section for each command.
pub fn manpage() -> Result<u8> {
    let (mut command, mut page) = (Arguments::command().disable_help_subcommand(true), Vec::new());
    command.build();
    let whole = Man::new(command.clone());
    for section in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
    ] {
        section(&whole, &mut page)?;
    }
    for subcommand in command.get_subcommands() {
        let (man, mut sections) = (Man::new(subcommand.clone()), Vec::new());
        for section in
            [Man::render_synopsis_section, Man::render_description_section, Man::render_options_section]
        {
            section(&man, &mut sections)?;
        }
        let sections = String::from_utf8(sections)?;
        let lines = sections.lines().map(|line| if line.starts_with(".SH") { ".PP" } else { line });
        let heading = format!(".SH \"MEMTRACE {}\"", subcommand.get_name().to_uppercase());
        page.extend(
            std::iter::once(heading.as_str()).chain(lines).flat_map(|line| line.bytes().chain(*b"\n")),
        );
    }
    page.extend(LAST_SECTIONS.bytes());
    print(&page).map(|()| 0)
}

pub fn schema() -> Result<u8> {
    print(Report::json_schema()?).map(|()| 0)
}
