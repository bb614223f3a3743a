//! Reads from the compiler's output how much LDS there is. `__shared__` variables are thread-local ones there.

use object::elf::PT_TLS;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};

/// The prelude's pointer to the running workgroup: the one thread-local variable that is not LDS.
const ANCHOR: &str = "__sim_group";

/// A module's thread-local storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadBlock {
    pub bytes: usize,
    /// The offset of the pointer whose address `__sim_locate` gives.
    pub anchor: usize,
}

/// The bytes of LDS that each kernel can reach, through its own code and all that it calls.
///
/// A kernel that is not `extern "C"` has no symbol of its plain name, and is left out, as HIP would not find it.
pub(super) fn by_kernel(object: &[u8], names: &[String]) -> object::Result<Vec<(String, usize)>> {
    let file = ElfFile64::<Endianness>::parse(object)?;
    let section_of = |name| file.symbol_by_name(name).and_then(|symbol| symbol.section_index());
    let anchor = section_of(ANCHOR);
    let mut kernels = Vec::new();
    for name in names {
        let Some(root) = section_of(name) else { continue };
        let (mut reached, mut visited, mut bytes) = (vec![root], 0, 0);
        while let Some(&index) = reached.get(visited) {
            visited += 1;
            let section = file.section_by_index(index)?;
            if matches!(section.kind(), SectionKind::Tls | SectionKind::UninitializedTls) && Some(index) != anchor {
                bytes += section.size() as usize;
            }
            for (_, relocation) in section.relocations() {
                if let RelocationTarget::Symbol(symbol) = relocation.target() {
                    let target = file.symbol_by_index(symbol)?.section_index();
                    reached.extend(target.filter(|target| !reached.contains(target)));
                }
            }
        }
        kernels.push((name.clone(), bytes));
    }
    Ok(kernels)
}

pub(super) fn thread_block(library: &[u8]) -> object::Result<ThreadBlock> {
    let file = ElfFile64::<Endianness>::parse(library)?;
    let segment = file.elf_program_headers().iter().find(|segment| segment.p_type(file.endian()) == PT_TLS);
    Ok(match (segment, file.symbol_by_name(ANCHOR)) {
        (Some(segment), Some(anchor)) => {
            ThreadBlock { bytes: segment.p_memsz(file.endian()) as usize, anchor: anchor.address() as usize }
        }
        // A compiler that strips its output costs the poisoning of LDS, and nothing else.
        _ => ThreadBlock { bytes: 0, anchor: 0 },
    })
}
