//! Several inputs in one run. The model is loaded once, and one bad file does not stop the others.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf, is_separator};

use crate::output::{self, Protected};
use crate::summary::Summary;
use crate::{Result, interrupt, terminal};

/// The extensions of the files that a command reads from a folder, and of those that it writes. It writes the first
/// unless it is told otherwise.
pub struct Kinds {
    pub inputs: &'static [&'static str],
    pub outputs: &'static [&'static str],
    /// Whether a folder may be one input: the frames of a clip.
    pub takes_frames: bool,
}

pub struct Job {
    pub input: PathBuf,
    pub out: PathBuf,
}

pub struct Batch {
    jobs: Vec<Job>,
    /// Where the outputs go, if each is named after its input.
    folder: Option<PathBuf>,
    protected: Protected,
}

impl Batch {
    pub fn new(model: &Path, inputs: &[PathBuf], out: &Path, format: Option<&str>, kinds: &Kinds) -> Result<Self> {
        let names_a_file = output::is_pipe(out) || output::has_extension(out, kinds.outputs);
        let is_several = inputs.len() > 1 || inputs[0].is_dir();
        let is_folder = !names_a_file
            && (out.is_dir()
                || out.to_string_lossy().ends_with(is_separator)
                || (is_several && out.extension().is_none()));
        let jobs = if is_folder {
            let format = format.unwrap_or(kinds.outputs[0]);
            let files = inputs.iter().map(|input| files_of(input, kinds)).collect::<Result<Vec<_>>>()?;
            let job = |input: PathBuf| {
                let mut name = input.file_stem().unwrap_or_default().to_owned();
                name.push(format!(".{format}"));
                Job { input, out: out.join(name) }
            };
            files.into_iter().flatten().map(job).collect()
        } else if inputs.len() > 1 || (is_several && !kinds.takes_frames) {
            return Err(format!("several inputs need a folder for --out, such as out/, not {}", out.display()).into());
        } else if format.is_some_and(|format| !output::has_format(out, format)) {
            return Err(format!("--format is for a folder; {} is written as its name says", out.display()).into());
        } else {
            vec![Job { input: inputs[0].clone(), out: out.to_owned() }]
        };
        let mut protected = Protected::default();
        protected.add_inputs(jobs.iter().map(|job| job.input.as_path()).chain([model]));
        Ok(Self { jobs, folder: is_folder.then(|| out.to_owned()), protected })
    }

    /// The one job, where a fault in its files should be found before `model` is downloaded.
    pub fn job_before(&self, model: &Path) -> Option<&Job> {
        self.jobs.first().filter(|job| self.folder.is_none() && !model.exists() && !output::is_pipe(&job.input))
    }

    /// Reads and checks each input with `prepare`, and gives it to `work`. `load` runs once, for the first good input.
    pub fn run<I, L>(
        mut self,
        as_json: bool,
        mut prepare: impl FnMut(&Job, &mut Protected) -> Result<I>,
        load: impl Fn() -> Result<L>,
        mut work: impl FnMut(&L, I, &Job) -> Result<Summary>,
    ) -> Result {
        self.jobs.iter().try_for_each(|job| output::check_json(&job.out, as_json))?;
        let _made = self.folder.as_deref().map(MadeFolder::new).transpose()?;
        let (mut loaded, mut failed) = (None, 0);
        for job in &self.jobs {
            let error = match prepare(job, &mut self.protected) {
                Ok(input) => {
                    let network = match &loaded {
                        Some(network) => network,
                        None => loaded.insert(load()?),
                    };
                    match work(network, input, job) {
                        Ok(summary) => {
                            self.protected.add_results(&job.input, &summary.outputs);
                            summary.show(Some(&job.input), as_json)?;
                            continue;
                        }
                        Err(error) if is_the_devices(&*error) => return Err(error),
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            if self.folder.is_none() {
                return Err(error);
            }
            let (name, error) = (job.input.display().to_string(), error.to_string());
            let named = if error.contains(&name) { error } else { format!("{name}: {error}") };
            terminal::say(format_args!("error: {named}"));
            failed += 1;
        }
        match (failed, self.jobs.len()) {
            (0, _) => Ok(()),
            (failed, all) => Err(format!("{failed} of {all} inputs failed, and {} were written", all - failed).into()),
        }
    }
}

/// Whether the next input would fail in the same way.
fn is_the_devices(error: &(dyn Error + 'static)) -> bool {
    use roctane::Error::{InvalidFile, Io};
    let Some(roctane_vae::Error::Runtime(error)) = error.downcast_ref() else { return false };
    !error.is_out_of_memory() && !matches!(error, InvalidFile { .. } | Io { .. })
}

/// `input` itself, or the files of the wanted kinds in it, by name.
fn files_of(input: &Path, kinds: &Kinds) -> Result<Vec<PathBuf>> {
    if output::is_pipe(input) {
        return Err("standard input has no name for its result; give a file for --out".into());
    }
    if !input.is_dir() {
        return Ok(vec![input.to_owned()]);
    }
    let files = fs::read_dir(input).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = files.map_err(|error| format!("cannot read {}: {error}", input.display()))?;
    let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| output::has_extension(file, kinds.inputs) && !is_hidden(file) && !file.is_dir());
    files.sort();
    if files.is_empty() {
        return Err(format!("{} holds no file that ends in .{}", input.display(), kinds.inputs.join(", .")).into());
    }
    Ok(files)
}

/// A folder for outputs. If it is new and stays empty, it goes again.
struct MadeFolder<'a>(Option<&'a Path>);

impl<'a> MadeFolder<'a> {
    fn new(path: &'a Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self(None));
        }
        fs::create_dir(path).map_err(|error| format!("cannot create the folder {}: {error}", path.display()))?;
        interrupt::note_made_folder(path);
        Ok(Self(Some(path)))
    }
}

impl Drop for MadeFolder<'_> {
    fn drop(&mut self) {
        let _ = self.0.map(fs::remove_dir);
    }
}
