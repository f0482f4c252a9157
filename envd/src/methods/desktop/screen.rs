//! `computer.describe`, `observe` and `zoom`, and the way from a pixel of a picture to the screen's.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use eip_spec::Timestamp;
use eip_spec::types::*;
use tokio::time::Instant;
use x11rb::connection::Connection;
use x11rb::errors::ReplyError;
use x11rb::protocol::randr::ConnectionExt as _;
use x11rb::protocol::shm::ConnectionExt as _;
use x11rb::protocol::xproto::{ConnectionExt as _, ImageFormat, ImageOrder};

use super::link::{Attempt, Fault, Link, unavailable};
use super::picture::{self, PIXEL_BYTES, Size};
use super::{conflict, invalid, link};
use crate::base::threads::blocking;
use crate::base::{Outcome, now};
use crate::methods::Op;
use crate::methods::transfer::PictureOpening;
use crate::sys;

const MEDIA_TYPE: &str = "image/jpeg";
const KEPT_VIEWS: usize = 16;
const VIEW_LIFETIME: Duration = Duration::from_secs(120);

/// A rectangle of the root window.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Area {
    corner: [i16; 2],
    size: Size,
}

#[derive(Clone, Debug, PartialEq)]
struct Monitor {
    name: String,
    area: Area,
}

/// What an observation fixes.
#[derive(Clone, Debug)]
pub(super) struct View {
    id: String,
    monitor: Monitor,
    /// The picture's.
    size: Size,
    taken: Instant,
}

pub(crate) fn describe(op: &Op, _: ComputerDescribe) -> Outcome<ComputerDescribeResult> {
    let link = link(op)?;
    let target = |Monitor { name, area: Area { size: [width, height], .. } }| {
        ComputerTarget::new(name.clone(), name, width.into(), height.into())
    };
    let targets: Vec<_> = monitors(&link)?.into_iter().map(target).collect();
    Ok(ComputerDescribeResult {
        observe_ready: !targets.is_empty() && has_usual_pixels(&link),
        input_ready: !targets.is_empty(),
        targets,
        scroll_units: vec![ScrollUnit::Steps],
    })
}

pub(crate) async fn observe(op: Op, params: ComputerObserve) -> Outcome<ComputerObserveResult> {
    let (opening, looking) = (PictureOpening::new(&op)?, op.clone());
    let look = move || {
        let link = link(&looking)?;
        let is_meant = |it: &Monitor| params.target_id.as_ref().is_none_or(|id| *id == it.name);
        let monitor = monitors(&link)?.into_iter().find(is_meant).ok_or_else(|| {
            conflict("target_id", "there is no such screen; `computer.describe` lists them")
        })?;
        let size = picture::fit(monitor.area.size, params.max_dimension);
        Ok((Shot::take(&link, monitor.area, size)?, monitor, size))
    };
    let (shot, monitor, size) = blocking(look).await?;
    let (reader, expires_at) = opening.start(&op, shot.jpeg, shot.len)?;
    let observation = Observation {
        observation_id: format!("observation-{}", op.common().next_serial()),
        target_id: monitor.name.clone(),
        width: size[0].into(),
        height: size[1].into(),
        mime_type: MEDIA_TYPE.into(),
        captured_at: shot.at,
    };
    let id = observation.observation_id.clone();
    let views = &mut op.resources.seat.lock().views;
    views.truncate(KEPT_VIEWS - 1);
    views.push_front(View { id, monitor, size, taken: Instant::now() });
    Ok(ComputerObserveResult { observation, reader, size_bytes: shot.len, expires_at })
}

pub(crate) async fn zoom(op: Op, params: ComputerZoom) -> Outcome<ComputerZoomResult> {
    let (opening, looking, asked) = (PictureOpening::new(&op)?, op.clone(), params.clone());
    let look = move || {
        let link = link(&looking)?;
        let view = View::find(&looking, &link, &asked.observation_id)?;
        let area = view.area(&asked.region)?;
        let size = picture::fit(area.size, asked.max_dimension);
        Ok((Shot::take(&link, area, size)?, view, size))
    };
    let (shot, view, size) = blocking(look).await?;
    let (reader, expires_at) = opening.start(&op, shot.jpeg, shot.len)?;
    let image = ZoomImage {
        source_observation_id: view.id,
        target_id: view.monitor.name,
        source_width: view.size[0].into(),
        source_height: view.size[1].into(),
        region: params.region,
        image_width: size[0].into(),
        image_height: size[1].into(),
        mime_type: MEDIA_TYPE.into(),
        captured_at: shot.at,
    };
    Ok(ComputerZoomResult { image, reader, size_bytes: shot.len, expires_at })
}

/// The primary one comes first.
fn monitors(link: &Link) -> Attempt<Vec<Monitor>> {
    let mut all = link.randr_get_monitors(link.root(), true)?.reply()?.monitors;
    all.retain(|it| it.width > 0 && it.height > 0);
    all.sort_by_key(|it| !it.primary);
    let named = all.into_iter().map(|it| {
        let name = String::from_utf8_lossy(&link.get_atom_name(it.name)?.reply()?.name).into();
        Ok(Monitor { name, area: Area { corner: [it.x, it.y], size: [it.width, it.height] } })
    });
    named.collect()
}

impl View {
    pub(super) fn find(op: &Op, link: &Link, id: &str) -> Attempt<Self> {
        let stale = |why| conflict("observation_id", format!("{why}; observe again"));
        let view = op.resources.seat.lock().views.iter().find(|view| view.id == id).cloned();
        let view =
            view.ok_or_else(|| stale("that is none of this Session's last 16 observations"))?;
        if view.taken.elapsed() > VIEW_LIFETIME {
            return Err(stale("the observation is more than two minutes old"));
        }
        if !monitors(link)?.contains(&view.monitor) {
            return Err(stale("the screen has moved, or changed its size"));
        }
        Ok(view)
    }

    /// Where a pixel of the picture is on the root window.
    pub(super) fn place(&self, field: &str, &Point { x, y }: &Point) -> Attempt<[i16; 2]> {
        let [width, height] = self.size.map(u32::from);
        let is_inside = x < width && y < height;
        let place = is_inside.then(|| self.scaled(0, x, 0).zip(self.scaled(1, y, 0))).flatten();
        let outside = || format!("({x}, {y}) is outside the picture, which is {width}x{height}");
        Ok(place.ok_or_else(|| invalid(field, outside()))?.into())
    }

    /// Every pixel of the screen that has a share in `region`.
    fn area(&self, &Region { left, top, right, bottom }: &Region) -> Attempt<Area> {
        let [width, height] = self.size.map(u32::from);
        let span = |axis, start, end, len| {
            (start < end && end <= len).then_some(())?;
            let first = self.scaled(axis, start, 0)?;
            Some((first, self.scaled(axis, end, len - 1)?.abs_diff(first)))
        };
        match span(0, left, right, width).zip(span(1, top, bottom, height)) {
            Some(((x, across), (y, down))) => Ok(Area { corner: [x, y], size: [across, down] }),
            None => {
                let why =
                    format!("the region is empty, or not inside the picture's {width}x{height}");
                Err(invalid("region", why).into())
            }
        }
    }

    /// `rounding` is added before the division.
    fn scaled(&self, axis: usize, at: u32, rounding: u32) -> Option<i16> {
        let Area { corner, size } = self.monitor.area;
        let offset = (at * u32::from(size[axis]) + rounding) / u32::from(self.size[axis]);
        corner[axis].checked_add(offset.try_into().ok()?)
    }
}

struct Shot {
    jpeg: File,
    len: u64,
    at: Timestamp,
}

impl Shot {
    fn take(link: &Link, area: Area, size: Size) -> Attempt<Self> {
        if !has_usual_pixels(link) {
            return Err(unavailable(
                "the screen must have 24-bit colour, as `-screen 0 WxHx24` has",
            ));
        }
        let (at, Area { corner: [x, y], size: [width, height] }) = (now(), area);
        let jpeg = match shared_pixels(link, area)? {
            Some(file) => {
                picture::jpeg(area.size, size, &|buffer, at| file.read_exact_at(buffer, at as u64))
            }
            None => {
                let asked =
                    link.get_image(ImageFormat::Z_PIXMAP, link.root(), x, y, width, height, !0);
                let pixels = asked?.reply()?.data;
                picture::jpeg(area.size, size, &|buffer, at| {
                    io::Read::read_exact(&mut pixels.get(at..).unwrap_or_default(), buffer)
                })
            }
        };
        let store = |bytes: Vec<u8>| {
            let mut jpeg = sys::memory_file()?;
            jpeg.write_all(&bytes).map(|()| Self { jpeg, len: bytes.len() as u64, at })
        };
        jpeg.and_then(store).map_err(no_picture)
    }
}

/// Has the server put the pixels in a file in memory, if it can. That is much faster than the socket.
fn shared_pixels(link: &Link, area: Area) -> Attempt<Option<File>> {
    if !link.shares_memory {
        return Ok(None);
    }
    let Area { corner: [x, y], size: [width, height] } = area;
    let (file, segment) = (sys::memory_file().map_err(no_picture)?, link.generate_id()?);
    file.set_len(u64::from(width) * u64::from(height) * PIXEL_BYTES as u64).map_err(no_picture)?;
    // If this is refused, so is the picture.
    link.shm_attach_fd(segment, file.try_clone().map_err(no_picture)?, false)?.ignore_error();
    let format = ImageFormat::Z_PIXMAP.into();
    let asked = link.shm_get_image(link.root(), x, y, width, height, !0, format, segment, 0)?;
    link.shm_detach(segment)?.ignore_error();
    match asked.reply() {
        Err(ReplyError::X11Error(_)) => Ok(None),
        reply => Ok(reply.map(|_| Some(file))?),
    }
}

fn has_usual_pixels(link: &Link) -> bool {
    let (setup, screen) = (link.setup(), link.screen());
    let mut visuals = screen.allowed_depths.iter().flat_map(|depth| &depth.visuals);
    let visual = visuals.find(|visual| visual.visual_id == screen.root_visual);
    let format = setup.pixmap_formats.iter().find(|format| format.depth == screen.root_depth);
    setup.image_byte_order == ImageOrder::LSB_FIRST
        && format.is_some_and(|format| format.bits_per_pixel == 32)
        && visual.is_some_and(|it| (it.red_mask, it.blue_mask) == (0xff_0000, 0xff))
}

fn no_picture(cause: io::Error) -> Fault {
    unavailable(format!("cannot make the picture: {}", eip_settings::in_words(cause)))
}
