//! Small files, as an editor or a shell has saved them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use eip_spec::Token;

/// Reads a regular file of at most `most` bytes. A device or a FIFO, named by mistake, is refused
/// before it can hang the reader.
pub fn read_bytes(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if File::open(path)?.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is larger than {} KiB", most >> 10)));
    }
    Ok(bytes)
}

/// [`read_bytes`], and then [`decode`].
pub fn read_text(path: &Path, most: u64) -> io::Result<String> {
    decode(&read_bytes(path, most)?)
}

/// Takes UTF-8, or the encoding that a BOM names.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a BOM is valid UTF-8, with a NUL beside each letter.
    if is_malformed || text.contains('\0') {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it must be saved as UTF-8"));
    }
    Ok(text.into())
}

/// Reads a file that holds a token and no more.
pub fn read_token(path: &Path) -> io::Result<Token> {
    read_text(path, 64 << 10)?.parse().map_err(io::Error::other)
}

/// Takes a `NAME: VALUE` from each line that is not blank or a `#` comment.
///
/// ```
/// let headers = eip_settings::parse_headers("# For the proxy.\r\nX-Key: a:b \r\n\r\n")?;
/// assert_eq!(headers, [("X-Key".into(), "a:b".into())]);
/// assert!(eip_settings::parse_headers("X-Key=a").is_err());
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn parse_headers(text: &str) -> io::Result<Vec<(String, String)>> {
    (text.lines().map(str::trim).zip(1..))
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| match line.split_once(':') {
            Some((name, value)) => Ok((name.trim().into(), value.trim().into())),
            None => Err(io::Error::other(format!("line {number} must be NAME: VALUE"))),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_read_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            fs::write(&file, bytes).unwrap();
            read_token(file.path()).map(|token| token.expose().to_owned())
        };
        let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        for saved in [b"tulip \n".into(), b"\n\ttulip\r\n\r\n".into(), wide("\u{feff}tulip\r\n")] {
            assert_eq!(read(&saved).unwrap(), "tulip");
        }
        for saved in [wide("tulip"), b"tul\xefp".into()] {
            assert_eq!(read(&saved).unwrap_err().to_string(), "it must be saved as UTF-8");
        }
        assert_eq!(read(&[b'a'; 70_000]).unwrap_err().to_string(), "it is larger than 64 KiB");
    }
}
